"""What the server has answered: numbers only, never text."""

from collections import Counter, deque
from dataclasses import dataclass

KEPT = 50


@dataclass(frozen=True)
class Record:
    time: float  # when it ended, in seconds since 1970
    route: str
    prompt_tokens: int
    cached_tokens: int  # of those
    completion_tokens: int
    prompt_tok_s: float
    decode_tok_s: float
    finish: str  # stop, length, tool_calls, cancelled or error


class History:
    """Belongs to the event loop."""

    def __init__(self) -> None:
        self.recent: deque[Record] = deque(maxlen=KEPT)
        self.requests: Counter[tuple[str, str]] = Counter()  # by route and finish
        self.refusals: Counter[int] = Counter()  # by HTTP status
        self.prompt_tokens = self.completion_tokens = 0

    def add(self, record: Record) -> None:
        self.recent.append(record)
        self.requests[record.route, record.finish] += 1
        self.prompt_tokens += record.prompt_tokens
        self.completion_tokens += record.completion_tokens
