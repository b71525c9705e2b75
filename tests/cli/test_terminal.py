import time

from tilefuse.cli import terminal


def test_piped_output_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    with terminal.status_line("Loading"):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0.01)
    printed, deadline = "", time.monotonic() + 30
    with terminal.status_line("Loading") as on_stage:
        on_stage("Frame 2 of [9]")
        while "Frame 2 of [9] (" not in printed and time.monotonic() < deadline:
            printed += capsys.readouterr().err
    assert "Frame 2 of [9] (" in printed
