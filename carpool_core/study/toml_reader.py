"""Parses and validates user-edited TOML files: study specs and policies."""

import tomllib

from pydantic import BaseModel, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from carpool_core.common.serialization import format_validation_errors
from carpool_core.errors import CarpoolError

MAX_TOML_BYTES = 1_000_000


class ConfigValidationError(CarpoolError):
    """An invalid configuration file. `errors` holds one message per invalid key."""

    def __init__(self, file_name: str, errors: list[str]) -> None:
        count_text = "a mistake" if len(errors) == 1 else f"{len(errors)} mistakes"
        super().__init__(f"{file_name} has {count_text} ({'; '.join(errors)})", "Correct the file and try again")
        self.errors = errors


def with_error_message(message: str) -> WrapValidator:
    """Return a validator that replaces the per-member errors of a union type with a single `message`."""

    def validate_value(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate_value)


def validate_config[M: BaseModel](model_class: type[M], fields: object, file_name: str) -> M:
    """Validate `fields` as `model_class`. Raise ConfigValidationError, naming `file_name`, on failure."""
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        if any(detail["loc"] == ("version",) for detail in error.errors()):
            raise ConfigValidationError(file_name, ["version: this carpool supports only 1, so upgrade it"]) from None
        raise ConfigValidationError(file_name, format_validation_errors(error)) from None


def parse_toml[M: BaseModel](model_class: type[M], content: bytes, file_name: str) -> M:
    """Parse UTF-8 TOML as `model_class`. Raise ConfigValidationError, naming `file_name`, on failure."""
    try:
        return validate_config(model_class, tomllib.loads(content.decode("utf-8-sig")), file_name)
    except UnicodeDecodeError:
        raise ConfigValidationError(file_name, ["it is not saved as UTF-8"]) from None
    except (ValueError, RecursionError) as error:
        raise ConfigValidationError(file_name, [f"not valid TOML: {error}"]) from None
