"""An executor for worker tests, which runs the source that it receives in place of a model.py."""


def warm_up():
    pass


class ModelExecutor:
    def __init__(self):
        self.call_count = 0

    def echo(self, settings, arrays):
        """Return the request, with the number of `echo` calls so far added to its settings."""
        self.call_count += 1
        return settings | {"calls": self.call_count}, arrays

    def run(self, settings, arrays):
        """Execute `settings["source"]` and return its variables `result` and `out`."""
        namespace = {"result": {}, "arrays": arrays, "out": {}} | settings
        exec(settings["source"], namespace)
        return namespace["result"], namespace["out"]
