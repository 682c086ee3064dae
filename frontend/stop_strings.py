"""Finds the first stop string in a stream of text, and holds back whatever might begin one."""


class StopStrings:
    def __init__(self, stops: list[str], include_in_output: bool) -> None:
        self._stops = stops
        self._include = include_in_output
        self._tail = ""  # the longest ending of the text that some stop string starts with

    def push(self, text: str, armed: bool) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string that `text` completed.

        One that completes while not `armed` is ordinary text.
        """
        old = len(self._tail)
        window = self._tail + text
        shown = old if self._include else 0  # an included stop string need not be held back
        if armed and (match := self._first_match(window, old)):
            end, start, stop = match
            self._tail = ""
            return window[shown : end if self._include else start], stop
        opening = min(_opening(window, stop) for stop in self._stops)
        self._tail = window[opening:]
        return (text if self._include else window[:opening]), None

    def flush(self) -> str:
        """The text held back, once the output has ended without completing it."""
        return "" if self._include else self._tail

    def _first_match(self, window: str, old: int) -> tuple[int, int, str] | None:
        """Of the matches that end in the new text, the one that ends first, then the longest."""
        starts = ((window.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        return min(((at + len(stop), at, stop) for at, stop in starts if at >= 0), default=None)


def _opening(window: str, stop: str) -> int:
    """Where the longest ending of `window` that is a proper start of `stop` begins."""
    at = window.find(stop[0], max(0, len(window) - len(stop) + 1))
    while at >= 0 and not stop.startswith(window[at:]):
        at = window.find(stop[0], at + 1)
    return at if at >= 0 else len(window)
