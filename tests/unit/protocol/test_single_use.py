from carpool_datasite.protocol.single_use import SingleUseRecord


def test_tags_survive_a_restart(tmp_path):
    record = SingleUseRecord(path := tmp_path / "uploaded.txt")
    assert "score" not in record
    assert not path.exists()
    record.add_tag("score")
    SingleUseRecord(path).add_tag("validation 0123")
    assert "score" in record
    restarted = SingleUseRecord(path)
    assert [tag in restarted for tag in ("score", "validation 0123", "validation 01")] == [True, True, False]


def test_write_interrupted_by_a_crash_loses_no_other_tag(tmp_path):
    SingleUseRecord(path := tmp_path / "uploaded.txt").add_tag("score")
    path.write_bytes(path.read_bytes() + b"\nvalid\xff\0")
    SingleUseRecord(path).add_tag("validation 0123")
    restarted = SingleUseRecord(path)
    assert "score" in restarted and "validation 0123" in restarted
