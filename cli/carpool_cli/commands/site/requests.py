"""`carpool site`: requests, review, approve, deny, revoke and results."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, StudyArgument, build_option, open_site
from carpool_cli.output import print_code, print_json, print_pairs, print_result, print_status_line, print_table

if TYPE_CHECKING:
    from carpool_datasite.approval.review import StudyReview
    from carpool_datasite.home import SiteHome

app = CommandGroup()

ReasonOption = Annotated[str, build_option("TEXT", "Sent to the orchestrator.")]
ByOption = Annotated[str, build_option("NAME", "Who decides. Logged with your user name, and not sent.")]
CommentOption = Annotated[str, build_option("TEXT", "Logged, and not sent.")]


def _warn_unless_serving(site: SiteHome, text: str) -> None:
    if not site.wakeup_pipe.has_listener():
        print_status_line(f"{text} while `carpool site serve` runs, and it is not running.")


@app.add_command("requests", example="carpool site requests --all")
def list_requests(
    include_all: Annotated[bool, typer.Option("--all", help="Also those already answered.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """List the studies that wait for your decision."""
    from carpool_datasite.approval.attribution import describe_attribution
    from carpool_datasite.study_records import build_request_record, list_request_stores

    site = open_site(home)
    stores = list_request_stores(site, include_answered=include_all)
    rows = [build_request_record(site, store) for store in stores]
    if as_json:
        print_json(rows)
    elif rows:
        columns = ["study", "name", "from", "received", "status"]
        table = [
            [row["digest"][:12], *(row[key] for key in ("name", "orchestrator", "received", "status"))] for row in rows
        ]
        if include_all:
            columns += ["decided by", "comment"]
            for cells, store in zip(table, stores, strict=True):
                cells += describe_attribution(store.load_decision())
        print_table(columns, table)
    else:
        print_status_line("No request has come." if include_all else "No request is waiting.")
    _warn_unless_serving(site, "Requests arrive only")


@app.add_command("review", example="carpool site review 3fa9c2d417be")
def review_request(
    study: StudyArgument,
    full: Annotated[bool, typer.Option("--full", help="Also show study.toml.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show who asks for what, what your policy says of it, and the code."""
    from carpool_datasite.approval.attribution import describe_attribution
    from carpool_datasite.approval.review import build_review
    from carpool_datasite.study_records import get_attribution_fields

    site = open_site(home)
    review = build_review(site, store := site.find_study_store(study))
    if as_json:
        print_json(asdict(review) | {"allowed": review.allowed} | get_attribution_fields(store))
        return
    # Print the code first, so that the review summary remains on screen.
    if full:
        print_code("study.toml", review.spec, "toml")
    if review.code:  # a statistics study has none
        print_code(f"model.py, sha256:{review.code_digest}", review.code, "python")
    if review.diff:
        print_code(f"Changes from the code last approved, in {review.last_approved}", review.diff, "diff")
    elif review.last_approved:
        print_result(f"The code is the same as that last approved, in {review.last_approved}.")
    _print_review(review, *describe_attribution(store.load_decision()))


def _print_review(review: StudyReview, author: str, comment: str) -> None:
    print_result("", f"{review.name} is {review.status}. Digest: {review.digest}", "")
    pairs = [(label, text) for label, text in (("Decided by", author), ("Comment", comment)) if text]
    for item in review.points:
        pairs.append((item.question, item.answer))
        pairs += [("  NOT ALLOWED", violation) for violation in item.breaches]
        if item.problem:
            pairs.append(("  CANNOT RUN", item.problem))
        elif item.policy and not item.breaches and not review.obstacle:
            pairs.append(("  allowed", item.policy))
    print_pairs(pairs)
    print_result("")
    if review.obstacle:
        print_result(f"Nothing can be approved: {review.obstacle}")
    elif review.status == "waiting":
        if review.problem:
            print_result(f"It cannot run here as things are: {review.problem}.")
        next_step = f"carpool site approve {review.digest[:16]}" if review.allowed else review.remedy
        print_result(f"Next: {next_step}, or carpool site deny {review.digest[:16]} --reason TEXT")


@app.add_command("approve", example="carpool site approve 3fa9c2d417be")
def approve_request(
    study: StudyArgument, by: ByOption = "", comment: CommentOption = "", home: HomeOption = DEFAULT_HOME
) -> None:
    """Sign a grant for exactly the code and spec that `review` showed."""
    from carpool_datasite.approval import decisions
    from carpool_datasite.study_records import find_data_problem

    site = open_site(home)
    store = site.get_study_store(decisions.approve_study(site, study, by=by, comment=comment).study)
    print_result(f"Approved {store.request.name}, sha256:{store.digest}")
    if problem := find_data_problem(site, store):
        print_status_line(f"It cannot run here as things are: {problem}.")
    _warn_unless_serving(site, "It trains only")


@app.add_command("deny", example="carpool site deny 3fa9c2d417be --reason 'Ask again in May'")
def deny_request(
    study: StudyArgument,
    reason: ReasonOption = "",
    by: ByOption = "",
    comment: CommentOption = "",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Refuse a request."""
    from carpool_datasite.approval import decisions

    site = open_site(home)
    decisions.deny_study(site, study, reason, by=by, comment=comment)
    print_result(f"Denied {site.find_study_store(study)}")
    _warn_unless_serving(site, "The answer is sent only")


@app.add_command("revoke", example="carpool site revoke 3fa9c2d417be")
def revoke_study(
    study: StudyArgument,
    reason: ReasonOption = "",
    by: ByOption = "",
    comment: CommentOption = "",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Revoke a grant. The study's code stops running here, for your own forecasts too."""
    from carpool_datasite.approval import decisions

    site = open_site(home)
    decisions.revoke_study(site, study, reason, by=by, comment=comment)
    print_result(f"Revoked {site.find_study_store(study)}")


@app.add_command("results", example="carpool site results rush-hour")
def show_results(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]", help="Default: every approved study.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show how studies went here: errors beside the baselines, what was sent, and any error."""
    from carpool_cli.commands.site import study_results
    from carpool_datasite.study_records import build_results_record, list_result_stores

    site = open_site(home)
    stores = list_result_stores(site, study)
    for store in stores:
        study_results.wait_for_pending_model(site, store)
    if as_json:
        print_json(list(map(build_results_record, stores)))
        return
    if not stores:
        print_status_line("No study has been approved here. See `carpool site requests`.")
    for store in stores:
        study_results.print_study_results(store)
