"""What the pydantic models of every protocol are made from."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from octavo.frontend.inputs.validation import RANGES

_T = TypeVar("_T")


class RequestModel(BaseModel):
    """Unknown fields are let through, as clients send many that concern only other servers."""

    def members(self) -> dict[str, Any]:
        """The fields that are not null, under the names that the client used."""
        fields = type(self).model_fields
        return {fields[name].alias or name: v for name, v in vars(self).items() if v is not None}


class ResponseModel(BaseModel):
    """A field whose default is None is left out of the answer unless it was set."""

    model_config = ConfigDict(extra="forbid")

    def members(self) -> dict[str, Any]:
        was_set = self.model_fields_set
        return {name: v for name, v in vars(self).items() if v is not None or name in was_set}


def within(name: str) -> Any:
    """The range of that field of `SamplingParams`."""
    lowest, highest = RANGES[name]
    return Field(ge=lowest, le=highest)


def refusing(reason: str = "", *, even_empty: bool = False) -> AfterValidator:
    def check(value: Any) -> None:
        if value or (even_empty and value is not None):
            raise PydanticCustomError("refused", "is not supported{reason}", {"reason": reason})

    return AfterValidator(check)


def _keep_original(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    validate(value)
    return value


# One error is enough, and a million of them would take a gigabyte.
Items = Annotated[list[_T], Field(fail_fast=True)]
# Validation would put the keys in another order, and so change the prompt.
AsSent = Annotated[_T, WrapValidator(_keep_original)]
# A field that is known only so that it can be refused. The description leaves it out.
Refused = SkipJsonSchema[Annotated[Any, refusing()]]
RefusedUnlessNull = SkipJsonSchema[Annotated[Any, refusing(even_empty=True)]]
# A list that grows with the tokens. It holds plain dictionaries, and may be a `LazyList`.
PerToken = SkipValidation[list[_T]]
