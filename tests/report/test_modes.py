from layersim.report import modes
from layersim.spec.results.modes import ModeRecord


def test_each_mode_record_has_a_report_of_its_own():
    kinds = [record.kind for record in (ModeRecord, *ModeRecord.__subclasses__())]
    assert sorted(kinds) == sorted(modes._REPORTS)
