"""Hard texts, on which two ways of tokenizing are compared at start-up."""

from collections.abc import Sequence

_TEXTS = (
    "",
    " ",
    "a",
    "Hello world, it's 12345 o'clock . Unbelievably, we don't stop!\nCafé 日本語 😀 𓀀 end",
    "  leading, trailing  ",
    "\n\nlines\r\n\r\n \n\t\ttabs \t \n   x    y" + " " * 70 + "z\n",
    "I'M HE'S we'Ll THEY'RE 'd 'ſ don’t camelCaseHTTPServer snake_case ǅungla",
    "1 12 123 1234 1234567890 3.14159 -1e-9 ٣٤٥٦ ①②③ ½ x² Ⅳ 1,000  7\n\n8",
    'def f(x):\n    return {"a": [1, 2]}  # ok?!\n\n\n//*/\n/ <a href="/x">&amp;</a>;\r\n',
    "Привет, мир! Γειά σου مرحبا שלום नमस्ते สวัสดี 안녕하세요 你好，世界。カタカナ ｶﾀｶﾅ",
    "e\u0301 \u1100\u1161\u11a8 \u212b ﬁ Ａｂｃ İı ß a\u0323\u0307\u0301 \u0301",
    "👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f 👍🏽 \ufffd \ufeff \ue000 ▁ ▁▁x Ġ <0x41>",
    "a\u00a0b \u0085 \u2003\u2003c \u2028\u2029 \u3000d \u200b \x0b\x0c \x1c\x1f \x00\x01\x7f \u00ad",
    "a" * 300 + "=" * 200 + "\n" * 40 + "ab" * 100,
    " ".join(chr(code) + "a" + chr(code) * 2 for code in range(0x20, 0x180)),
)


def samples(tokens: Sequence[str]) -> list[str]:
    """The fixed texts, and some of these added tokens next to letters, spaces and each other."""
    first = tokens[:8]
    spread_out = tokens[:: len(tokens) // 8 + 1]
    last = tokens[-4:]
    texts = list(_TEXTS)
    for token in dict.fromkeys([*first, *spread_out, *last]):
        texts.append(f"{token}a{token} b {token}{token}\n{token}  \n c\n\n{token[:-1]} 1{token}")
        texts.append(f" {token} ")
    return texts
