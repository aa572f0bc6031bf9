"""Recognizing secrets and removing them from everything that Burnish prints, stores or sends.

A secret is recognized by its place (an option such as `api_key`, a flag, a header, part of a URL),
by the prefix of a well-known provider, or by its value: that of an environment variable with a
secret's name, or one that `remember_secrets` has seen. A value from the environment is replaced by
`${NAME}`, and any other by `REDACTED`. Only copies for output are redacted.
"""

import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

REDACTED = "<redacted-secret>"

# These match a name that has been normalized to lowercase words joined by underscores.
_CREDENTIAL = (
    r"(pass(word|wd|phrase)|_pwd|(^|_)(secret|credential|cookie)s?|authorization|(^|_)(auth|bearer)"
    r"|(api|access|secret|private|account|subscription|license|auth|openai|wandb)_?keys?"
    r"|(api|access|auth|bearer|session|refresh|security|private|sas|hf|hub|github)_?tokens?"
    r"|(db|database|user|smtp|proxy)_pass)"
)
_SECRET_NAME = re.compile(rf"{_CREDENTIAL}$")
_AMBIGUOUS_NAME = re.compile(rf"(^|_)(key|token)$|{_CREDENTIAL}_")
_ORDINARY_NAME = re.compile(
    r"(^|_)(prompt|answer|response|question|column|label|input|output|text|source)_key$"
    r"|(^|_)(reward|fn|sort|model|cache|target|metric)_key$"
    r"|(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio)_token$"
    r"|_(env|var|variable|name|file|path|dir|sock|url|uri|type|mode|method|header|prompt|template)$"
)
_PROSE_NAME = re.compile(r"(^|_)(prompt|template|stop|instructions?|rubric)$")

_ORDINARY_VALUE = re.compile(
    r"|empty|none|null|dummy|anon|true|false|[\w~./-]+\.(json|pem|txt|ya?ml)", re.IGNORECASE
)
_ONE_LONG_WORD = re.compile(r"[\w.~+/=:!@#%^&*$-]{12,}")
_COLUMN_NAME = re.compile(r"([A-Z]?[a-z]{0,20}+\d{0,2}+([_.]|$)){1,12}")
_ONLY_VARIABLES = re.compile(r"([^:$]*:|[^$]{0,7})(\$\{\w+\}[^$]{0,3})+")
"""Such as `Bearer ${KEY}` or `me:${PASSWORD}`, which name a secret and do not reveal it."""

_USERINFO = re.compile(
    # Without a password, it is a token only in HTTP. In abfs://, it is the name of a container.
    r"(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^\s/@]*:))(?P<secret>[^\s/?#]+)@"
    r"|(?<=://)(?P<unescaped>[\w.%-]+:(?!:|\d*[/?#,'\"])[^\s@]{1,256})@"
)
_QUERY = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<secret>[^\s&#'\"`]*[^\s&#'\"`.,:;)\]])")
_SIGNATURE = re.compile(r"(x-(amz|goog)-)?(sig|signature|credential)|key|token|jwt", re.IGNORECASE)
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|s(v|s|rt|r|p|t|e|pr|ip|i|dd|es|koid|ktid|kt|ke|ks|kv|aoid|uoid|cid)",
    re.IGNORECASE,
)
"""What S3, GCS, CloudFront and Azure add beside a signature. It changes with each signing."""
_URL_QUERY = re.compile(r"\?(?P<query>[^\s#]*)")
_PROVIDER_KEY = re.compile(
    r"(?<![\w/.-])(?P<secret>sk-(?=[\w-]{0,200}\d)[\w-]{16,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}"
    r"|github_pat_\w{30,}|AIza[\w-]{35}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)"
)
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
"""Gives the text to put in place of one secret."""


def is_secret(name: str, value: object) -> bool:
    """Whether an option, flag, header or variable with this name and value is a credential.

    A name such as `judge_key` or `token` may also hold a column's name or a tokenizer's token, so
    there the form of the value decides.
    """
    name = _normalize(name)
    if not isinstance(value, str):
        return type(value) is int and value >= 1000 and bool(_SECRET_NAME.search(name))
    if _ORDINARY_NAME.search(name) or _ORDINARY_VALUE.fullmatch(value):
        return False
    return bool(_SECRET_NAME.search(name) or (_AMBIGUOUS_NAME.search(name) and _is_opaque(value)))


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable's name says that it holds a secret."""
    name = _normalize(name)
    marked = _SECRET_NAME.search(name) or _AMBIGUOUS_NAME.search(name) or "token" in name.split("_")
    return bool(marked) and not _ORDINARY_NAME.search(name)


def redact(text: str) -> str:
    """Return a message, a log line or a traceback without its secrets."""
    return _replace_in_text(_replace_known(text, _known_secrets()), _placeholder)


def redact_settings(settings: Any) -> Any:
    """Return a copy of nested mappings and lists without their secrets."""
    known = _known_secrets()
    named = map_text(settings, lambda text: _replace_known(text, known))
    return _replace_in_settings(named, _placeholder)


def remember_secrets(settings: Any) -> None:
    """Note the secrets in settings or in a list of arguments, to redact them wherever they recur.

    A library may quote a key without the name that marks it as one.
    """

    def remember(secret: str) -> str:
        forms = (secret, secret.rpartition(" ")[2], secret.partition(":")[2])
        _remembered.update(form for form in forms if is_distinctive(form) and "${" not in form)
        return secret

    _replace_in_settings(settings, remember)
    _remembered.discard(REDACTED)


def public_name(location: str) -> str:
    """Return a path or URL without credentials, for use as a name.

    It stays the same when a password is changed or the URL is signed again.
    """
    return redact(strip_credentials(location))


def strip_credentials(text: str) -> str:
    """Remove the user, the password and the whole signature from each URL in `text`."""

    def strip_query(match: re.Match[str]) -> str:
        pairs = [part.partition("=") for part in match["query"].split("&")]
        public = [pair for pair in pairs if not _is_secret_parameter(pair[0], pair[2])]
        if len(public) == len(pairs):
            return match[0]
        kept = ["".join(pair) for pair in public if not _SIGNING_PARAMETER.fullmatch(pair[0])]
        return f"?{'&'.join(kept)}" if kept else ""

    return _URL_QUERY.sub(strip_query, _USERINFO.sub("", text))


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Remove secrets from an exception that leaves this block, and from its causes.

    If a cause holds a secret, the chain becomes a redacted note. The exception keeps its type,
    unless its message does not come from its arguments.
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


def is_distinctive(value: str) -> bool:
    """Whether a value is unlikely to occur by chance, so that every occurrence can be replaced."""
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


def _is_opaque(value: str) -> bool:
    """Whether a value has the form of a generated key, and not of a name, a token or a sentence."""
    return bool(_ONE_LONG_WORD.fullmatch(value)) and not _COLUMN_NAME.fullmatch(value)


def _is_secret_parameter(name: str, value: str) -> bool:
    return bool(value and _SIGNATURE.fullmatch(name)) or is_secret(name, value)


def _placeholder(secret: str) -> str:
    return secret if _ONLY_VARIABLES.fullmatch(secret) else REDACTED


def _known_secrets() -> dict[str, str]:
    """Map each known secret to its replacement, longest first, since one may contain another."""
    known = dict.fromkeys(_remembered.copy(), REDACTED)
    for name, value in sorted(os.environ.items()):
        if is_distinctive(value) and is_secret_variable(name):
            known[value] = f"${{{name}}}"
    secrets = (secret for secret in known if not _ORDINARY_VALUE.fullmatch(secret))
    return {secret: known[secret] for secret in sorted(secrets, key=len, reverse=True)}


def _replace_known(text: str, known: Mapping[str, str]) -> str:
    for secret, replacement in known.items():
        text = text.replace(secret, replacement)
    return text


def _replace_in_text(text: str, replace: _Replace, prose: bool = False) -> str:
    """In `prose`, such as a prompt, `password=...` is taken to be part of the wording."""

    def substitute(match: re.Match[str]) -> str:
        group = "secret" if match["secret"] else "unescaped"
        name, secret = match.groupdict().get("name"), match[group]
        if match.re is _QUERY:
            if not _is_secret_parameter(match["name"], secret):
                return match[0]
        elif name and (secret.startswith("$") or not is_secret(name, secret)):
            return match[0]
        start, end = (place - match.start() for place in match.span(group))
        return match[0][:start] + replace(secret) + match[0][end:]

    for pattern in (_USERINFO, _QUERY, _PROVIDER_KEY, _BEARER, *(() if prose else _NAMED_VALUES)):
        text = pattern.sub(substitute, text)
    return text


def _replace_in_settings(value: Any, replace: _Replace, name: str = "") -> Any:
    """`name` is the key or flag that `value` belongs to."""
    if isinstance(value, Mapping):
        # Everything under a key such as `credentials` is secret.
        inherited = _SECRET_NAME.search(_normalize(name))
        return {
            key: _replace_in_settings(item, replace, name if inherited else str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        names = _item_names(value, name)
        items = [_replace_in_settings(x, replace, n) for x, n in zip(value, names, strict=True)]
        return items if isinstance(value, list) else tuple(items)
    if is_secret(name, value):
        return replace(str(value))
    if isinstance(value, str):
        return _replace_in_text(value, replace, prose=bool(_PROSE_NAME.search(_normalize(name))))
    return value


def _item_names(items: list[Any] | tuple[Any, ...], name: str) -> Iterator[str]:
    """Name each item of a list after its flag, after its header, or else after the list."""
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
            belongs = flag and (first or (isinstance(item, str) and _is_opaque(item)))
            yield flag if belongs and is_secret(flag, item) else name
            first = False
