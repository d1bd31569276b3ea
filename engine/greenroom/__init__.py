"""The Greenroom engine: runs a mixture-of-experts model from an expert cache."""

from typing import TYPE_CHECKING

from greenroom.lazy import lazy_exports

__all__ = ["Engine", "EngineFault", "ReplyStream", "UserError"]

if TYPE_CHECKING:
    from greenroom.errors import EngineFault, UserError
    from greenroom.generation.engine import Engine
    from greenroom.generation.reply_stream import ReplyStream
else:
    __getattr__ = lazy_exports(
        __all__, "greenroom.errors", "greenroom.generation.reply_stream", "greenroom.generation.engine"
    )

    def __dir__():  # for a notebook's completion
        return [*__all__, *globals()]
