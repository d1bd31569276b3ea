"""Validates a request's JSON with pydantic, and turns the first failure into an error that names the field's path."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, Union, get_args

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from greenroom.server.errors import ApiError, InvalidField, UnsupportedField

T = TypeVar("T")
Json = dict[str, Any]

_EXPECTED = {  # by pydantic's error type
    "string_type": "a string",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "dict_type": "an object",
    "model_type": "an object",
    "tuple_type": "a list",
}
_UNION_TAG = "|"  # marks the steps of an error's location that are not part of the path


class JsonObject(BaseModel):
    """The base of every schema. Nothing is coerced, a null field counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, loc_by_alias=False)
    discriminator: ClassVar[str] = "type"
    overridden_by: ClassVar[Mapping[str, str]] = {}  # a field is ignored, even if invalid, when this other one is set

    @classmethod
    def matches(cls, data: Json) -> bool:
        """Whether `OneOf` validates `data` as this class."""
        return data.get(cls.discriminator) in _tags(cls)

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """A required field that is absent becomes null, so that its error says which type it needs."""
        ignored = {name for name, other in cls.overridden_by.items() if data.get(other)}
        return _required(cls) | {name: it for name, it in data.items() if it is not None and name not in ignored}

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: object) -> object:
        return cls.normalize(data) if isinstance(data, dict) else data


@cache
def _required(schema: type[JsonObject]) -> dict[str, None]:
    return {field.alias or name: None for name, field in schema.model_fields.items() if field.is_required()}


@cache
def _tags(schema: type[JsonObject]) -> tuple[object, ...]:
    field = schema.model_fields[schema.discriminator]
    return get_args(field.annotation) + (() if field.is_required() else (None,))


Request = TypeVar("Request", bound=JsonObject)


def validate(schema: type[Request], data: Json) -> Request:
    try:
        return schema.model_validate(data)
    except ValidationError as failure:
        error = _first_error(failure)
    raise error  # not chained: pydantic's error holds the whole request


def _first_error(failure: ValidationError) -> ApiError:
    first = failure.errors()[0]
    location = [step for step in first["loc"] if not str(step).startswith(_UNION_TAG)]
    error: ApiError
    if first["type"] == "value_error":
        error = first["ctx"]["error"]
    elif first["type"] == "literal_error":
        error = InvalidField("must be one of " + ", ".join(re.findall(r"'([\w-]+)'", first["ctx"]["expected"])))
    else:
        missing = first["input"] is None and isinstance(location[-1], str)
        error = InvalidField(f"{'is missing. It ' * missing}must be {_EXPECTED.get(first['type'], 'valid')}")
    steps = [*location, error.param] if error.param else location
    error.param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}".rstrip("_") for step in steps)[1:]
    return error


def _tagged_union(union: object, handler: GetCoreSchemaHandler) -> Any:
    members = get_args(union)
    tags = [f"{_UNION_TAG}{index}" for index in range(len(members))]
    candidates = list(zip(tags, members, strict=True))[:-1]

    def tag_of(value: object) -> str:
        return next((tag for tag, member in candidates if isinstance(value, dict) and member.matches(value)), tags[-1])

    tagged: Any = tuple(Annotated[member, Tag(tag)] for member, tag in zip(members, tags, strict=True))
    return handler.generate_schema(Annotated[Union[tagged], Discriminator(tag_of)])  # noqa: UP007


def must(rule: str) -> WrapValidator:
    """One message for whatever is wrong with the value."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise InvalidField(f"must {rule}") from None

    return WrapValidator(check)


def in_range(least: int, most: int | None = None) -> AfterValidator:
    def check(value: int) -> int:
        if value < least or (most is not None and value > most):
            raise InvalidField(f"must be at least {least}" if most is None else f"must be {least} to {most}")
        return value

    return AfterValidator(check)


def not_empty(rule: str) -> AfterValidator:
    def check(items: T) -> T:
        if not items:
            raise InvalidField(f"must {rule}")
        return items

    return AfterValidator(check)


def unsupported(feature: str, *off: object) -> AfterValidator:
    """Refuses every value but those that turn the feature off."""

    def check(value: object) -> None:
        if value not in off:
            raise UnsupportedField(feature)

    return AfterValidator(check)


def aliases(*names: str) -> Any:
    """The first of these that the request sets gives the value."""
    return Field(validation_alias=AliasChoices(*names))


OneOf = Annotated[T, GetPydanticSchema(_tagged_union)]
"""The first member of a union that `matches` the value, or else the last."""

Lenient = Annotated[T, BeforeValidator(lambda value: value if isinstance(value, dict) else {})]
"""An object, under a name that some clients use for other things. Those are ignored."""

Array = Annotated[tuple[T, ...], Field(strict=False, fail_fast=True)]
Int = Annotated[int, BeforeValidator(lambda it: int(it) if isinstance(it, float) and it.is_integer() else it)]
Number = Annotated[int | float, must("be a number")]

EMPTY_OBJECT: Any = Field({}, validate_default=True)
EMPTY_ARRAY: Any = Field([], validate_default=True)
"""Defaults that are validated, so that an error names what the absent value should hold."""
