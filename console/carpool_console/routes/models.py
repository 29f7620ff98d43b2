"""Routes that list the site's models with their live accuracy, and promote and roll back the active one."""

import asyncio
from itertools import groupby
from operator import attrgetter

from fastapi import APIRouter, HTTPException, Response

from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.errors import CarpoolError
from carpool_datasite.approval.attribution import build_attribution
from carpool_datasite.models.promotion import promote_model, roll_back_model
from carpool_datasite.models.registry import load_registry
from carpool_datasite.models.status import ModelInfo, list_models

router = APIRouter()


@router.get("/models")
def show_models(context: ContextDependency) -> Response:
    """Render each dataset's active model and its other models."""
    return _render_models(context)


def _render_models(context: RequestContext, error: CarpoolError | None = None) -> Response:
    groups = {name: list(models) for name, models in groupby(list_models(context.site), attrgetter("dataset"))}
    return context.render_page("models.html", error, groups=groups, histories=load_registry(context.site).histories)


def _find_model(context: RequestContext, digest: str) -> ModelInfo:
    for model in list_models(context.site):
        if model.digest == digest:
            return model
    raise HTTPException(404)


@router.get("/models/{digest}/change")
def confirm_change(context: ContextDependency, digest: str) -> Response:
    """Render the form that rolls back the model `digest` if it is active, or else promotes it; change nothing."""
    model = _find_model(context, digest)
    history = load_registry(context.site).histories.get(model.dataset, ())
    replaced = history[-2:-1] if model.active else history[-1:]
    if model.active and not replaced:
        return context.redirect_with_message("/models", "")
    other = _find_model(context, replaced[0]) if replaced else None
    old_model, new_model = (model, other) if model.active else (other, model)
    return context.render_page("model_change.html", model=model, old_model=old_model, new_model=new_model)


@router.post("/models/{digest}/promote")
def submit_promotion(context: ContextDependency, digest: str) -> Response:
    """Make the model `digest` the active one of its dataset."""
    model = _find_model(context, digest)
    try:
        if not model.active:
            attribution = build_attribution(**context.get_form_fields(("by", "comment")))
            asyncio.run(promote_model(context.site, digest, attribution))
    except CarpoolError as error:
        return _render_models(context, error)
    return context.redirect_with_message("/models", f"{model.study} is the active model of {model.dataset}.")


@router.post("/models/{digest}/rollback")
def submit_rollback(context: ContextDependency, digest: str) -> Response:
    """Replace the model `digest` with its predecessor, unless another one has become active."""
    model = _find_model(context, digest)
    try:
        if not model.active:
            raise CarpoolError(f"{model.study} is no longer active, so nothing was done", "Check the models again")
        attribution = build_attribution(**context.get_form_fields(("by", "comment")))
        store = roll_back_model(context.site, model.dataset, attribution)
    except CarpoolError as error:
        return _render_models(context, error)
    return context.redirect_with_message(
        "/models", f"{store.request.name} is the active model of {model.dataset} again."
    )
