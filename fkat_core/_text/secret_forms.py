"""Recognizes a secret by its own form, by its place in a URL, or by a name such as `password` before it.

Like `secrets`, this module has to run on Python 3.8 with only the standard library.
"""

from __future__ import annotations

import functools
import os
import re
import string
from collections.abc import Iterator

# Names, in lower case. The first two kinds say that their value is a secret, and the third that it may be.
_TELLING_ANYWHERE = re.compile(
    r"secret|passw|passphrase|credential|api.?key|authorization|connection.?string|webhook",
)
_TELLING_AT_THE_END = re.compile(
    r"""(
        token | pwd | auth | signature | jwt | cookies? | bearer
        | (\b|_) (sig | pass | pw | pat | creds | otp | sas | hook.?url)
        | (access | private | account | license | wandb | app | client | session | signing | encryption) .? key
    )$""",
    re.VERBOSE,
)
_SUGGESTIVE = re.compile(
    r"(\b|_)(keys?|tokens?|auth|jwt|cookie|session(id)?|login|license)(\b|_|\d)|key$",
)
_HARMLESS_NAME = re.compile(
    r"""(
        file | path | dir
        | (\b|_) (eos|bos|pad|unk|sep|cls|mask|special|start|end|stop|next|last|first|image|per) .? token
    )$""",
    re.VERBOSE,
)
# Every name above holds one of these, so the rest of a text needs no closer look.
_STEM = re.compile(
    r"(?:secret|pa[st]|pw|cred|key|auth|connection|hook|token|sig|jwt|cookie|bearer|otp|sas|session|login|license)"
    r"[\w.-]*"
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_LONGEST_NAME = 60
_TO_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # `lower` may change a text's length

# Values.
_PLACEHOLDER = re.compile(r"(?i:true|false|none|null)|str|\{[\w.]*\}|\$[A-Z_]+|\$\{\w+\}|\*\*\*|")
_SMALL_NUMBER = re.compile(r"[\d.]{1,5}")
_FILE_NAME = re.compile(r"(/[\w.-]+){2,}\.[a-z]{2,4}")
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{16,}")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{12,}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# What may follow a name. In JSON that quotes source, the quotes are escaped. Most jobs need few of these patterns,
# so each is compiled when it is first used.
_QUOTE = r"""\\?["']"""
_SCHEME = r"(?:(?:Bearer|Basic|Token)[ ])?"
_OPENING = rf"""[bfr]?(?:(?P<escape>\\)|""|'')?(?P<quote>["'])(?![,)](?:\s|$)|[ ][+%][ ]){_SCHEME}"""
_INSIDE_QUOTES = r"(?:(?!(?P=quote))[^\\\n]|(?(escape)(?!)|\\.)){1,8000}"
_LITERAL = rf"{_OPENING}(?P<value>{_INSIDE_QUOTES})"
_BARE_TEXT = r"""[^\s"'\\&;,()\[\]{}%]{0,8000}"""
_BARE = rf"(?![bfr]{_QUOTE}){_SCHEME}(?P<value>{_BARE_TEXT}(?:%(?!3B|26){_BARE_TEXT}){{0,500}})(?P<code>[(\[])?"
_END_OF_NAME = rf"(?:{_QUOTE}\]?|: str[\w |]*?(?= =))?"  # a key's closing quote, or an annotation

_ASSIGNMENTS = (
    rf"{_END_OF_NAME}(?: *= *|%3D|: *){_LITERAL}",  # token = "x"
    rf"{_END_OF_NAME}(?:=(?!=)|%3D|: *){_BARE}",  # token=x, but not the code `token = x`
    rf"(?:{_QUOTE}[)\]])? or {_LITERAL}",  # getenv("TOKEN") or "x"
)
_AFTER_A_FLAG = (
    rf" +{_LITERAL}",  # --token "x"
    rf" +(?!-){_BARE}",  # --token x
    rf"{_QUOTE},\s*(?!{_QUOTE}-){_LITERAL}",  # ["--token", "x"]
    rf"{_QUOTE},(?:[^()]|\([^()]{{0,200}}\)){{0,400}}?\bdefault ?= ?{_LITERAL}",  # "--token", default="x"
)
_LOOKUP = rf"(?:env|get|setdefault|pop)\(\s*{_QUOTE}$"
_AFTER_A_LOOKUP = rf"{_QUOTE},\s*(?:default ?= ?)?{_LITERAL}"  # getenv("TOKEN", "x")
_AFTER_AUTH = rf"{_END_OF_NAME} *[=:]? *[(\[][^,()\[\]]{{1,200}},\s*{_LITERAL}"  # auth=("me", "x")
_AFTER_COOKIE = r"""(?:: *|=| +)(?P<value>[\w.-]+=[^\s"'\\;]*(?:; ?[\w.-]+=[^\s"'\\;]*)+)"""  # a=x; b=y
_NEARBY = (  # ordinary strings stand here too, so the value has to look random
    rf"{_QUOTE},\s*{_LITERAL}",  # set("token", "x")
    rf"(?: *= *[\w.]*)?\(\s*{_LITERAL}",  # login("x")
    rf"(?: *= *[\w.]*)?\([^,()]{{1,200}},\s*{_LITERAL}",  # token = setting("name", "x")
)
_PROSE = re.compile(r"\w+: [a-z]{1,10}")  # invalid token: expired

# Secrets that need no name. Each pattern begins with fixed text where it can, which makes the search quick.
_REST_OF_URL = r"""[^\s"'\\<>()\[\]{}`]{0,2000}[\w=/-]"""
_SELF_EVIDENT = tuple(
    re.compile(pattern)
    for pattern in (
        # A password may hold a raw "/" or "@", so after "user:" everything up to the last "@" goes.
        r"://(?P<value>[^\s/:@]*:(?!\d+/)\S{0,2000}|[^\s/]{1,2000})@",
        r"""key=(?<=[?&;]key=)(?P<value>[^\s&;"']+)""",
        r"Bearer (?P<value>[\w.~+/=-]{8,})",
        r"""curl [^\n]{0,500}?(?<= )(?:-u|--user) ["']?[^\s:]*:(?P<value>[^\s"']+)""",
        r"PRIVATE KEY-----(?P<value>(?:\s|\\n)+[A-Za-z0-9+/]{16}[A-Za-z0-9+/=\s\\]*)",
        r"(?P<value>eyJ[\w-]{8,4000}\.[\w-]{8,}\.[\w-]*)",  # a JSON web token
        r"\b(?P<value>(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abpr]-|xapp-|dapi|AKIA|ASIA|AIza|wandb_v1_|nvapi-)"
        r"(?=[\w-]{0,200}[A-Z\d])[\w-]{16,})",
        # Whoever has a webhook's URL can post to it. HTTP clients' errors give the path apart from the host.
        rf"hooks\.slack(?:-gov)?\.com/\w+/(?P<value>{_REST_OF_URL})",
        r"/services/(?P<value>T[A-Z\d]+/B[A-Z\d]+/\w+)",  # Slack
        r"/api/(?:v\d+/)?webhooks/(?P<value>\d+/[\w-]+)",  # Discord
        r"/bot(?P<value>\d+(?::|%3A)[\w-]+)",  # Telegram
        r":AA(?<=\d{6}:AA)(?P<value>[\w-]{30,})",  # a Telegram bot's token by itself
        rf"/webhookb2/(?P<value>{_REST_OF_URL})",  # Teams
        rf"://(?:ntfy\.sh|hc-ping\.com|maker\.ifttt\.com|events\.pagerduty\.com)/(?P<value>{_REST_OF_URL})",
        rf"://(?:(?<=slack://)|(?<=discord://)|(?<=tgram://)|(?<=msteams://)|(?<=gchat://))(?P<value>{_REST_OF_URL})",
    )
)
_ANY_WEBHOOK = re.compile(
    rf"""://[^\s"']{{0,200}}?(?:\b|_)(?:web)?hooks?(?:\.[\w.:-]+)?/(?P<value>{_REST_OF_URL})""", re.IGNORECASE
)


def find_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Where each secret starts and ends. They come in no order, and may overlap."""
    for pattern in _SELF_EVIDENT:
        for match in pattern.finditer(text):
            yield match.span("value")
    for match in _ANY_WEBHOOK.finditer(text):
        if looks_random(match["value"]):
            yield match.span("value")
    yield from _find_by_name(text)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, an option or an argument of this name and value is a secret as a whole."""
    if not _may_name_a_secret(name) or _PLACEHOLDER.fullmatch(value) or _is_path(value):
        return False
    name = name.lower()
    if _TELLING_ANYWHERE.search(name):
        return True
    if _TELLING_AT_THE_END.search(name):
        return not _SMALL_NUMBER.fullmatch(value)
    if name.endswith("key") and _KEY_LIKE.fullmatch(value):
        return True
    return "/" not in value and " " not in value and looks_random(value)


@functools.lru_cache(maxsize=4096)
def _may_name_a_secret(name: str) -> bool:
    name = name.lower()
    if _HARMLESS_NAME.search(name):
        return False
    patterns = (_TELLING_ANYWHERE, _TELLING_AT_THE_END, _SUGGESTIVE)
    return any(pattern.search(name) for pattern in patterns)


def looks_random(text: str) -> bool:
    """Whether some part of the text was made by a machine, as `q7XkP2mZr9Lw` was and `resnet50baseline` was not."""
    for word in _LONG_WORD.findall(text):
        if word.isdigit():
            continue
        digits = sum(map(str.isdigit, word))
        has_both_cases = word not in (word.lower(), word.upper())
        if digits >= 4 or (digits and has_both_cases) or len(word) >= 24:
            return True
    return bool(_UUID.search(text))


def _find_by_name(text: str) -> Iterator[tuple[int, int]]:
    last_found = range(0)
    for stem in _STEM.finditer(text.translate(_TO_LOWER_CASE)):
        before = text[max(stem.start() - _LONGEST_NAME, 0) : stem.start()]
        lead = before.rstrip(_NAME_CHARACTERS)
        name = before[len(lead) :] + text[stem.start() : stem.end()]
        if _may_name_a_secret(name) and stem.end() + 1 not in last_found:
            for start, end in _values_after(name, lead, text, stem.end()):
                last_found = range(start, end)
                yield start, end


def _values_after(name: str, lead: str, text: str, position: int) -> Iterator[tuple[int, int]]:
    """The secrets that belong to a name, which follows `lead` and ends at `position` in the text."""
    patterns = list(_ASSIGNMENTS)
    if name.startswith("--"):
        patterns += _AFTER_A_FLAG
    if re.search(_LOOKUP, lead):
        patterns.append(_AFTER_A_LOOKUP)
    if name.lower().endswith("auth"):
        patterns.append(_AFTER_AUTH)
    if name.lower().endswith(("cookie", "cookies")):
        patterns.append(_AFTER_COOKIE)
    for pattern in patterns:
        match = re.compile(pattern).match(text, position)
        if not match or not is_secret(name, match["value"]):
            continue
        if not _is_code(name, match) and not _is_prose(name, match[0]):
            yield match.span("value")
    for pattern in _NEARBY:
        match = re.compile(pattern).match(text, position)
        if match and is_secret(name, match["value"]) and looks_random(match["value"]):
            yield match.span("value")


def _is_code(name: str, match: re.Match[str]) -> bool:
    """Whether the matched value is source code, as in `token=tokens[0]`, `token=token` and `token=args.token`."""
    if "code" not in match.re.groupindex:
        return False
    return bool(match["code"]) or match["value"].rpartition(".")[2] == name


def _is_prose(name: str, rest: str) -> bool:
    return bool(_PROSE.fullmatch(name + rest)) and not _TELLING_ANYWHERE.search(name.lower())


def _is_path(value: str) -> bool:
    """Whether the value looks like an absolute path. A slash is not enough, as one base64 key in 64 begins with one.

    The path itself is not tried, as its disk may be a dead mount.
    """
    if not value.startswith("/"):
        return False
    return value.split("/")[1] in _top_folders() or bool(_FILE_NAME.fullmatch(value))


@functools.lru_cache(maxsize=1)
def _top_folders() -> frozenset[str]:
    try:
        return frozenset(os.listdir("/"))
    except OSError:
        return frozenset()
