import pytest

from engine.errors import StartupError
from engine.files import read_json, read_json_lines, read_json_object, read_text, read_yaml


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return saved


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_is_the_same_however_it_was_saved(saved, encoding, line_end):
    text = "name: café\xa0😀\n\nend\n"
    assert read_text(saved(text.replace("\n", line_end).encode(encoding))) == text


def test_json_lines_keep_their_numbers_and_unicode_separators(saved):
    assert list(read_json_lines(saved('"a\u2028b"\r\n \r\n{"c": 1}'))) == [(1, "a\u2028b"), (3, {"c": 1})]


def test_a_repeated_json_key_is_refused_only_on_request(saved):
    path = saved('{"a": 1, "a": 2}')
    assert read_json(path) == {"a": 2}
    with pytest.raises(StartupError, match="file, line 1: the key 'a' appears twice"):
        list(read_json_lines(path, unique_keys=True))


def test_missing_and_oversized_files(saved, tmp_path):
    assert read_json_object(tmp_path / "absent", missing_ok=True) == {}
    with pytest.raises(StartupError, match="absent: No such file"):
        read_json_object(tmp_path / "absent")
    with pytest.raises(StartupError, match="larger than 1 MiB"):
        read_text(saved(b" " * (2**20 + 1)), max_bytes=2**20)


def test_a_yaml_key_may_override_a_merged_one(saved):
    assert read_yaml(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}\n"))["b"] == {"x": 3, "y": 2}
    assert read_yaml(saved("# nothing\n")) is None


@pytest.mark.parametrize(
    ("read", "content", "words"),
    [
        (read_text, b"\xef\xbb\xbfa\n\xe9\n", "line 2: not UTF-8"),
        (read_json, '{\n"a": 1,\n// hush\n}', "line 3: not JSON (it allows no comments)"),
        (read_json, '{"a": 1,}', "comma"),
        (read_json, "[" * 100_000, "nested too deeply"),
        (read_json_object, "[]", "must hold a JSON object"),
        (lambda path: list(read_json_lines(path)), "1\n\nhush\n", "line 3: not JSON"),
        (
            read_yaml,
            "a:\n  b: 1\n  b: 2\n",
            "line 3: not valid YAML: b is given twice; the first is on line 2",
        ),
        (read_yaml, "a:\n\tb: 1\n", "line 2: not valid YAML: it holds a tab"),
        (read_yaml, "a: 1\nb: 2026-13-01\n", "line 2: not valid YAML: the value is not a valid timestamp"),
        (read_yaml, "a: !!bool hush\n", "line 1: not valid YAML"),
        (read_yaml, "a: 1\nb: *hush\n", "line 2: not valid YAML: found undefined alias; put"),
        (read_yaml, "a: !hush x\n", "line 1: not valid YAML"),
        (read_yaml, 'a: "hush\nb: 1\n', "line 1: not valid YAML"),
        (read_yaml, "a: 1\n---\nb: 1\n", "line 2: not valid YAML: it holds a second document"),
        (read_yaml, "a: 1\nb: \x01\n", "line 2: not valid YAML: remove the control character"),
        (read_yaml, "- " * 2000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str | bytes) else "",
)
def test_a_mistake_names_the_file_line_and_cause_but_no_value(saved, read, content, words):
    path = saved(content)
    with pytest.raises(StartupError) as caught:
        read(path)
    message = str(caught.value)
    assert str(path) in message
    assert words in message
    assert "hush" not in message
    assert "\n" not in message
