"""The `version` field of a stored model whose second format only adds fields that have defaults."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

type Version2 = Annotated[Literal[2], BeforeValidator(lambda version: 2 if version == 1 else version)]
