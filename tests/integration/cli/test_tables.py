import sys

from carpool_cli.output import print_table


def test_columns_align_by_display_width(capsys):
    print_table(["sensor", "count"], [("東京", 5), ("A\x1b", 1200), ("short",), (None, 7)], numeric_columns=["count"])
    assert capsys.readouterr().out.splitlines() == [
        "sensor      count",
        "-----------------",
        "東京            5",
        "A<U+001B>    1200",
        "short",
        "                7",
    ]


def test_long_cell_wraps_only_on_tty(capsys, monkeypatch):
    table = ["site", "reason"], [("alder", "not before the council has met in May")]
    monkeypatch.setenv("COLUMNS", "30")
    print_table(*table)
    assert capsys.readouterr().out.splitlines()[2:] == ["alder   not before the council has met in May"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(*table)
    assert capsys.readouterr().out.splitlines()[2:] == ["alder   not before the council", "        has met in May"]
