"""Patterns for the string formats that are enforced. Any other format is an annotation."""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# There are no leap seconds, because neither Python nor JavaScript can read them.
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)"

_BASE64 = "[A-Za-z0-9+/]"
_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_IPV4_PREFIXED = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"


def _ipv6_groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_ipv6_groups(left)}::{_ipv6_groups(7 - left)}" for left in range(8))
_IPV6 = f"(?:(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|{_SHORTENED}|::(?:ffff:)?{_IPV4})"
_IPV6_PREFIXED = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+[a-zA-Z]{{2,63}}"


def _uri_text(others: str) -> str:
    return rf"(?:[\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"(?:{_uri_text(':')}*@)?(?:{_uri_text('')}*|\[{_IPV6}\])(?::\d*)?"
_PATH = f"{_uri_text(':@/')}*"
_URI = (
    f"[a-zA-Z][a-zA-Z0-9+.-]*:(?://{_AUTHORITY}(?:/{_PATH})?|/?(?:{_uri_text(':@')}{_PATH})?)"
    rf"(?:\?{_uri_text(':@/?')}*)?(?:#{_uri_text(':@/?')}*)?"
)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # The rest are pydantic's.
    "base64": f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?",
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_PREFIXED,
    "ipv6interface": _IPV6_PREFIXED,
    "ipvanyinterface": f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}",
}
FORMAT_PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _FORMATS.items()}
