"""Deletion of the model states that a finished study cannot need again."""

from carpool_datasite.study_store import SiteStudyStore


def is_state_prunable(store: SiteStudyStore, state: str) -> bool:
    """Return whether the state with the hex digest `state` is deleted once the site's model is built.

    Nothing that another party sees may depend on whether such a state still exists.
    """
    progress = store.load_progress()
    # If the orchestrator saw no round complete, a later study starts from the initial state.
    return store.receipt_path.exists() and progress.rounds > 1 and progress.finalized_state not in (None, state)


def prune_checkpoints(store: SiteStudyStore) -> None:
    """Delete all states but the final one, once the study is closed and the site's model is built.

    The final state stays for members that missed the last round, and for studies that start from this one.
    """
    paths = list(store.checkpoint_directory.glob("*"))
    if len(paths) < 2 or not store.model_path.exists():
        return
    prunable_paths = [path for path in paths if is_state_prunable(store, path.name.rpartition("-")[2])]
    if len(prunable_paths) < len(paths):
        for path in prunable_paths:
            path.unlink(missing_ok=True)
