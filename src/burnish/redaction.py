"""Recognizing secrets and removing them from everything that Burnish prints, stores or sends.

A credential is certain to be a secret. It is recognized by its place (an option such as `api_key`,
a header, the password or signature of a URL), by a provider's prefix, or as the value of a secret
environment variable. It is redacted wherever it recurs, and it may change when a run resumes.

A suspected secret, such as a random-looking `judge_key`, may be an ordinary option. It is redacted
only where it stands, and a resume notices when it changes.

A value from the environment is replaced by `${NAME}`, and any other by `REDACTED`. Only copies for
output are redacted.
"""

import json
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any

REDACTED = "<redacted-secret>"


class _NameKind(IntEnum):
    """How strongly an option's name suggests that its value is a secret, from least to most."""

    ORDINARY = 0
    SUSPECT_IF_RANDOM = 1
    SUSPECT_UNLESS_WORDS = 2
    SUSPECT = 3
    CREDENTIAL = 4


# The first pattern that occurs in the normalized name decides.
_NAME_KINDS = {
    _NameKind.ORDINARY: (
        r"_(env|var|variable|name|user|file|path|dir|root|sock|url|uri|type|mode|method|header"
        r"|prompt|template)$"
    ),
    _NameKind.CREDENTIAL: (
        r"(pass(word|wd|phrase)|_pwd|authorization|(db|database|user|smtp|proxy)_pass"
        r"|(api|app|client|consumer|signing|webhook)_?secrets?"
        r"|(api|access|secret|private|account|subscription|license|auth|openai|wandb)_?keys?"
        r"|(api|access|auth|bearer|session|refresh|security|private|sas|hf|hub|github)_?tokens?)$"
    ),
    _NameKind.SUSPECT: r"^(pwd|pass)$|(^|_)credentials?$",
    _NameKind.SUSPECT_UNLESS_WORDS: r"(^|_)(secrets?|cookies?|auth|bearer|password_\w+)$",
    _NameKind.SUSPECT_IF_RANDOM: r"key$|(^|_)(key|token|secret|jwt)(_|$)",
}
_PROSE_NAME = re.compile(r"(^|_)(prompt|template|stop|instructions?|rubric)$")

_ORDINARY_VALUE = re.compile(
    r"|empty|none|null|dummy|anon|true|false|\{\w*\}|[\w~./-]+\.(jsonl?|parquet|csv|pem|txt|ya?ml)",
    re.IGNORECASE,
)
_KEY_CHARACTERS = re.compile(r"[\w.~+/=:!@#%^&*$-]{12,}")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{10,}")
_WORD = re.compile(r"([A-Z]{1,15}|[a-z]{0,15}([A-Z][a-z]{2,14})*)\d{0,2}")
"""Matches an ordinary word in upper or lower case, or several words in camel case."""
_WORDS_OR_NUMBER = re.compile(r"([^\W\d]|[ -])+|\d{1,9}")
_ONLY_VARIABLES = re.compile(r"([^:$]*:|[^$]{0,7})(\$\{\w+\}[^$]{0,3})+")
"""Matches text such as `Bearer ${KEY}` or `me:${PASSWORD}`, which names a secret's variable."""

_USERINFO = re.compile(
    # A user name with no password is a token only in HTTP. In abfs://, it names a container.
    r"(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^\s/@]*:))(?P<secret>[^\s/?#]+)@"
    r"|(?<=://)(?P<unescaped>[\w.%-]+:(?!:|\d*[/?#,'\"])[^\s@]{1,256})@"
)
_QUERY = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<secret>[^\s&#'\"`]*[^\s&#'\"`.,:;)\]])")
_SIGNATURE = re.compile(r"(x-(amz|goog)-)?(sig|signature|credential)", re.IGNORECASE)
_PARAMETER_ALIASES = {"code": "key", "token": "secret"}
"""Maps a URL parameter's name to an option name, whose stricter rule then decides whether the value
is a secret. Azure Functions passes its key in a parameter called `code`."""
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|s(v|s|rt|r|p|t|e|pr|ip|i|dd|es|koid|ktid|kt|ke|ks|kv|aoid|uoid|cid)",
    re.IGNORECASE,
)
"""The query parameters that S3, GCS, CloudFront and Azure add to a URL each time it is signed."""
_URL_QUERY = re.compile(r"\?(?P<query>[^\s#]*)")
_PROVIDER_KEY = re.compile(
    r"(?<![\w/.-])(?P<secret>(sk|glpat|xox[abp])-(?=[\w-]{0,200}[\dA-Z])[\w-]{16,}"
    r"|hf_[A-Za-z0-9]{30,}|(gh[pousr]|github_pat)_\w{30,}|AIza[\w-]{35}|A[KS]IA[A-Z0-9]{16}\b"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)"
)
_WEBHOOK = re.compile(r"(hooks\.slack\.com/\w+|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)")
_BEARER = re.compile(r"\bBearer (?P<secret>(?=[\w.~+/-]{0,200}\d)[\w.~+/-]{8,}=*)")
_NAMED_VALUES = (
    # password=X and --api-key=X, but not a keyword argument in a line of code.
    re.compile(
        r"(?<![^\s;`'\"])(?P<name>[\w.-]+)=['\"]?(?P<secret>[^\s;`'\"(),\[\]{}]++)(?![(),\[{])"
    ),
    re.compile(r"(?<!\S)(?P<name>--[\w-]+) +['\"]?(?P<secret>[^\s`'\"-][^\s`'\"]*)"),
    # An entry in JSON or in the repr of a dict.
    re.compile(r"""['"](?P<name>[\w-]+)['"]: ?\[?['"](?P<secret>[^'"\n]+)"""),
    # An HTTP header.
    re.compile(
        r"(?<![\w-])(?P<name>Authorization|Cookie|[A-Za-z]+(-[A-Za-z]+){1,5}): ?"
        r"((Bearer|Basic|Token) )?(?P<secret>[^\s`'\"]+(; [^\s`'\"]+)*)"
    ),
)
_FLAG = re.compile(r"--?[A-Za-z][\w-]*")

_remembered: set[str] = set()

_Replace = Callable[[str], str]
"""Returns the text to put in place of one secret."""
_Recognize = Callable[[str, object], bool]
"""A function that decides from a name and a value whether the value must be replaced. It is either
`is_secret` or `is_credential`."""


def is_credential(name: str, value: object) -> bool:
    """Whether an option, flag or header with this name and value is certain to be a secret."""
    return _name_kind(name) is _NameKind.CREDENTIAL and is_secret(name, value)


def is_secret(name: str, value: object) -> bool:
    """Whether an option, flag or header is a credential or a suspected secret."""
    kind = _name_kind(name)
    if not isinstance(value, str):
        return type(value) is int and value >= 1000 and kind >= _NameKind.SUSPECT
    if kind is _NameKind.ORDINARY or _ORDINARY_VALUE.fullmatch(value):
        return False
    if kind is _NameKind.SUSPECT:
        return not value.startswith("/")  # `pwd` is also the working directory
    if kind is _NameKind.SUSPECT_UNLESS_WORDS and not _WORDS_OR_NUMBER.fullmatch(value):
        return True
    return kind is _NameKind.CREDENTIAL or _looks_random(value)


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable may hold a secret, judging by its name alone."""
    return name != "PWD" and _name_kind(name) is not _NameKind.ORDINARY


def secret_variables() -> dict[str, str]:
    """Return the environment variables that hold credentials, by name."""

    def holds_credential(name: str, value: str) -> bool:
        # Unlike an option, a variable whose name ends like this is almost always a credential.
        if _normalize(name).endswith(("_token", "_secret")) and _KEY_CHARACTERS.fullmatch(value):
            return not _ORDINARY_VALUE.fullmatch(value)
        return is_secret(name, value)

    variables = sorted(os.environ.items())
    return {k: v for k, v in variables if is_unlikely_by_chance(v) and holds_credential(k, v)}


def redact(text: str) -> str:
    """Return a message, a log line or a traceback without its secrets."""
    return _replace_in_text(replace_known(text, known_secrets()), _placeholder, is_secret)


def redact_settings(settings: Any) -> Any:
    """Return a copy of nested mappings and lists without their secrets."""
    return _replace_in_settings(redact_known(settings), _placeholder, is_secret)


def redact_known(value: Any) -> Any:
    """Return a copy of a text, or of nested data, with only the `known_secrets` replaced.

    Use it for tasks and responses, where text that merely looks like a secret must be kept.
    """
    known = known_secrets()
    return map_text(value, lambda text: replace_known(text, known))


def redact_names(metrics: Mapping[str, float]) -> dict[str, float]:
    """Remove credentials from the names of metrics, some of which the user's code has chosen."""
    known = known_secrets()
    return {replace_known(strip_credentials(name), known): x for name, x in metrics.items()}


def mask_credentials(settings: Any) -> Any:
    """Return a copy of settings that stays the same when only their credentials change.

    It is for comparing and hashing, and not for output, because suspected secrets remain in it.
    """
    known = dict.fromkeys(known_secrets(), REDACTED)
    masked = map_text(settings, lambda x: _strip_urls(replace_known(x, known), is_credential))
    return _replace_in_settings(masked, lambda _: REDACTED, is_credential)


def remember_secrets(settings: Any) -> None:
    """Record the credentials in `settings`, so that this process redacts them from any text.

    A library's error may quote an API key without the option name that marks it as a secret.
    """

    def remember(secret: str) -> str:
        forms = (secret, secret.rpartition(" ")[2], secret.partition(":")[2])
        _remembered.update(x for x in forms if is_unlikely_by_chance(x) and "${" not in x)
        return secret

    _replace_in_settings(settings, remember, is_credential)
    _remembered.discard(REDACTED)


def public_name(location: str) -> str:
    """Return a path or URL without its credentials, for use in messages and metric names.

    It stays the same when a password is changed or the URL is signed again.
    """
    return replace_known(strip_credentials(location), known_secrets())


def strip_credentials(text: str) -> str:
    """Remove the user, the password and the whole signature from each URL in `text`."""
    return _strip_urls(text, is_secret)


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Remove secrets from an exception that leaves this block, and from its causes.

    If a cause holds a secret, the chain of causes is replaced by a redacted note. If redacting the
    exception's `args` does not clean its message, a `RuntimeError` is raised in its place.
    """
    try:
        yield
    except BaseException as error:
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause and redact(text := "".join(traceback.format_exception(cause))) != text:
            error.__cause__ = error.__context__ = None
            error.add_note(f"\nIt was caused by:\n{text.rstrip()}")
        if notes := getattr(error, "__notes__", None):
            error.__notes__ = [redact(note) for note in notes]
        if redact(str(error)) != str(error):
            error.args = map_text(error.args, redact)
        if redact(str(error)) == str(error):
            raise
        message = redact("".join(traceback.format_exception_only(error)).rstrip())
        raise RuntimeError(message).with_traceback(error.__traceback__) from None


def is_unlikely_by_chance(value: str) -> bool:
    """Whether `value` is long enough that it would not appear in a text by coincidence."""
    mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return len(value) >= 12 or (len(value) >= 7 and mixed)


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Apply `change` to each string in nested lists, tuples and the values of mappings."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_text(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_text(item, change) for key, item in value.items()}
    return value


@lru_cache(maxsize=4096)
def _normalize(name: str) -> str:
    """Turn `X-Api-Key`, `--api-key` and `apiKey` into words joined by underscores."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


@lru_cache(maxsize=4096)
def _name_kind(name: str) -> _NameKind:
    kinds = (kind for kind, pattern in _NAME_KINDS.items() if re.search(pattern, _normalize(name)))
    return next(kinds, _NameKind.ORDINARY)


def _looks_random(value: str) -> bool:
    """Whether a value has the form of a generated key, and not of a name, a path or a sentence."""
    runs = _LONG_RUN.findall(value) if _KEY_CHARACTERS.fullmatch(value) else []
    return not all(map(_WORD.fullmatch, runs))


def _is_secret_parameter(name: str, value: str, recognize: _Recognize) -> bool:
    if _SIGNATURE.fullmatch(name):
        return not _ORDINARY_VALUE.fullmatch(value)
    return recognize(_PARAMETER_ALIASES.get(name.lower(), name), value)


def _strip_urls(text: str, recognize: _Recognize) -> str:
    def strip_query(match: re.Match[str]) -> str:
        pairs = [part.partition("=") for part in match["query"].split("&")]
        public = [pair for pair in pairs if not _is_secret_parameter(pair[0], pair[2], recognize)]
        if len(public) == len(pairs):
            return match[0]
        kept = ["".join(pair) for pair in public if not _SIGNING_PARAMETER.fullmatch(pair[0])]
        return f"?{'&'.join(kept)}" if kept else ""

    return _URL_QUERY.sub(strip_query, _USERINFO.sub("", text))


def _placeholder(secret: str) -> str:
    """Return `REDACTED`, or `secret` itself if it only names a variable, as in `Bearer ${KEY}`."""
    return secret if _ONLY_VARIABLES.fullmatch(secret) else REDACTED


def known_secrets() -> dict[str, str]:
    """Map each known secret to its replacement, longest first, since one may contain another."""
    known = dict.fromkeys(_remembered.copy(), REDACTED)
    known |= {value: f"${{{name}}}" for name, value in secret_variables().items()}
    known = {json.dumps(secret)[1:-1]: REDACTED for secret in known} | known  # Escaped in JSON.
    secrets = (secret for secret in known if not _ORDINARY_VALUE.fullmatch(secret))
    return {secret: known[secret] for secret in sorted(secrets, key=len, reverse=True)}


def replace_known(text: str, known: Mapping[str, str]) -> str:
    """Replace the `known_secrets` in `text`. Text that only looks like a secret stays as it is."""
    for secret, replacement in known.items():
        text = text.replace(secret, replacement)
    return text


def _replace_in_text(
    text: str, replace: _Replace, recognize: _Recognize, prose: bool = False
) -> str:
    """Replace the secrets in `text` that have a known form, such as a URL's password.

    In `prose`, such as a prompt, `password=...` is treated as ordinary text.
    """

    def substitute(match: re.Match[str]) -> str:
        group = "secret" if match["secret"] else "unescaped"
        name, secret = match.groupdict().get("name"), match[group]
        if match.re is _QUERY:
            if not _is_secret_parameter(match["name"], secret, recognize):
                return match[0]
        elif name and (secret.startswith("$") or not recognize(name, secret)):
            return match[0]
        start, end = (place - match.start() for place in match.span(group))
        return match[0][:start] + replace(secret) + match[0][end:]

    patterns = (_USERINFO, _QUERY, _PROVIDER_KEY, _WEBHOOK, _BEARER)
    for pattern in patterns if prose else (*patterns, *_NAMED_VALUES):
        text = pattern.sub(substitute, text)
    return text


def _replace_in_settings(settings: Any, replace: _Replace, recognize: _Recognize) -> Any:
    """Replace the secrets in nested settings, recognizing them by their names and values."""

    def visit(value: Any, name: str) -> Any:
        """Redact `value`, which belongs to the key or flag `name`."""
        if name == "tool_schema":  # It describes arguments such as `password`, and holds none.
            return map_text(value, lambda text: _replace_in_text(text, replace, recognize, True))
        if isinstance(value, Mapping) and "mcp" in value and "name" not in value:
            # An MCP server chooses the names of its headers and variables, so any may be a secret.
            return {
                k: visit(v, "secret" if k in ("headers", "env") else k) for k, v in value.items()
            }
        if isinstance(value, Mapping):
            # The entries under a key such as `credentials` are at least as secret as that key.
            outer = name if _name_kind(name) > _NameKind.SUSPECT_IF_RANDOM else ""
            return {k: visit(v, max(str(k), outer, key=_name_kind)) for k, v in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(visit, value, _item_names(value, name)))
            return items if isinstance(value, list) else tuple(items)
        if recognize(name, value):
            return replace(str(value))
        if isinstance(value, str):
            prose = bool(_PROSE_NAME.search(_normalize(name)))
            return _replace_in_text(value, replace, recognize, prose)
        return value

    return visit(settings, "")


def _item_names(items: list[Any] | tuple[Any, ...], name: str) -> Iterator[str]:
    """Yield, for each list item, the name that decides whether the item is a secret.

    That is the flag or header name that the item belongs to, or else the list's own `name`.
    """
    if len(items) == 2 and "header" in name.lower() and isinstance(items[0], str):
        yield from (name, items[0] if _FLAG.fullmatch(f"-{items[0]}") else name)
        return
    flag, first = "", False
    for item in items:
        if isinstance(item, str) and _FLAG.fullmatch(item.partition("=")[0]):
            flag, first = "" if "=" in item else item, True
            yield name
        else:
            # A flag may take several keys, but a positional argument may also follow it.
            belongs = flag and (first or (isinstance(item, str) and _looks_random(item)))
            yield flag if belongs and is_secret(flag, item) else name
            first = False
