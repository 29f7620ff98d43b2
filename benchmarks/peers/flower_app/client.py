"""A simulated site in Flower."""

from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from benchmarks.peers import plaintext_study

app = ClientApp()


@app.query()
def handle_query(message: Message, context: Context) -> Message:
    """Reply with the model's initial weights."""
    return _build_reply(
        message, {"weights": plaintext_study.build_weights(Path(message.content["request"]["directory"]))}
    )


@app.train()
def handle_train(message: Message, context: Context) -> Message:
    """Reply with one round's update, and keep the site-local parameters in `context.state`."""
    response, local_state = plaintext_study.train_site(*_parse_request(message, context))
    context.state["site"] = ConfigRecord({"local": local_state})
    return _build_reply(message, response)


@app.evaluate()
def handle_evaluate(message: Message, context: Context) -> Message:
    """Fine-tune the final model, and reply with its test error sums."""
    return _build_reply(message, plaintext_study.finalize_site(*_parse_request(message, context)))


def _parse_request(message: Message, context: Context) -> tuple[Path, int, bytes, bytes | None]:
    request = message.content["request"]
    local_state = context.state["site"]["local"] if "site" in context.state else None
    return Path(request["directory"]), context.node_config["partition-id"], request["state"], local_state


def _build_reply(message: Message, response: plaintext_study.SiteResponse) -> Message:
    return Message(RecordDict({"response": ConfigRecord(dict(response))}), reply_to=message)
