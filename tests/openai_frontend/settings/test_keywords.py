import pytest

from engine.errors import StartupError
from openai_frontend.settings import load_settings
from openai_frontend.settings.command_line import parse_settings


def test_python_values_mean_what_the_flags_mean(tmp_path):
    template = tmp_path / "chat.jinja"
    template.touch()
    settings = load_settings(
        tmp_path,
        environ={},
        port=0,
        max_body_bytes="64MiB",
        trust_remote_code=True,
        devices=[0, 1],
        api_key=("a,b", "c"),
        chat_template=template,
        defaults={"temperature": 0.5},
    )
    flags = "--port 0 --max-body-bytes 64MiB --trust-remote-code --devices 0 1 --api-key a,b c"
    more = ["--defaults", "temperature=0.5", "--chat-template", template]
    assert settings == parse_settings([tmp_path, *flags.split(), *more])


def test_models_and_keys_are_lists_of_dicts(monkeypatch):
    monkeypatch.setenv("WEB_KEY", "hush")
    settings = load_settings(
        models=[{"model": "org/chat", "name": "chat", "aliases": ["gpt"]}, "org/embed"],
        keys=[{"name": "web", "key_env": "WEB_KEY", "models": ["gpt"]}],
    )
    assert [model.names for model in settings.models] == [("chat", "gpt"), ("org/embed",)]
    assert (settings.keys[0].key, settings.keys[0].models) == ("hush", ("gpt",))


def test_keywords_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    config = tmp_path / "server.yaml"
    config.write_text("model: m\nport: 1\nhost: file\nroot_path: /file\n")
    monkeypatch.setenv("OPENAI_FRONTEND_PORT", "2")
    monkeypatch.setenv("OPENAI_FRONTEND_HOST", "env")
    settings = load_settings(config=config, port=3, root_path=None)
    assert (settings.port, settings.host, settings.root_path) == (3, "env", "/file")
    assert load_settings(config=config, environ={}).host == "file"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "Name a MODEL"),
        ({"model": "m", "prot": 1}, "prot: is not a known key here. Did you mean port?"),
        ({"model": "m", "prot": None}, "Did you mean port?"),
        ({"model": "m", "port": True}, "port: expected a whole number"),
        ({"model": "m", "api_key": None}, "api_key: needs a value"),
        ({"model": "m", "api_key": {"hush"}}, "api_key: expected a string, number, bool, path, list or dict"),
        ({"model": "m", "api_key": [b"hush"]}, "not bytes"),
        ({"models": ["a", {"model": "b", "dtype": "int3"}]}, "models[1].dtype: 'int3' is not one of"),
        ({"config": "absent.yaml"}, "absent.yaml: No such file"),
    ],
)
def test_a_mistake_is_raised_and_nothing_is_printed(keywords, words, capfd):
    with pytest.raises(StartupError) as caught:
        load_settings(environ={}, **keywords)
    assert words in str(caught.value)
    assert "hush" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
