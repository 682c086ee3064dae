"""The values of `format` that are enforced. Any other is an annotation, as the standard allows.

Each pattern covers the usual spellings of its format, and leaves out those that
common parsers refuse, such as a leap second or the year 0.
"""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
)
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOUR})"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)]
)
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _url_char(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_SEGMENTS = f"(/{_url_char(':@')}*)*"
_AUTHORITY = rf"//({_url_char(':')}*@)?(\[({_IPV6})\]|{_url_char('')}*)(:\d{{0,5}})?{_SEGMENTS}"
_QUERY = rf"(\?{_url_char(':@/?')}*)?(#{_url_char(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?({_url_char(':@')}+{_SEGMENTS})?){_QUERY}"
_RELATIVE = f"({_AUTHORITY}|/({_url_char(':@')}+{_SEGMENTS})?|{_url_char('@')}+{_SEGMENTS})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


VERSIONED_UUIDS = {f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"}
"""pydantic's names, which the standard lacks."""

FORMATS = VERSIONED_UUIDS | {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": _HOST,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": _IPV6,
    "json-pointer": "(/([^/~]|~[01])*)*",
    "time": _TIME,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}{_QUERY}",
    "uuid": _uuid(_HEX, _HEX),
}

PART_LENGTHS = {
    "email": r"^[^@]{1,64}@([^.]{1,63}\.)*[^.]{1,63}$",
    "hostname": r"^([^.]{1,63}\.)*[^.]{1,63}$",
}
"""A grammar can afford to count these only in a string that has no other rule."""
