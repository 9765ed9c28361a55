"""Tables at a terminal's width."""

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from changeover.cli.tables import Column, lay_out

TASKS = [
    Column("task", ["web.0123456789ab", "web.ba9876543210"]),
    Column("host", ["ip-10-0-0-1.ec2.internal", "ip-10-0-0-2.ec2.internal"]),
    Column("version", ["626dc774", "626dc774"]),
    Column("ports", ["", ""]),
    Column("message", ["", "its health check failed: the connection was refused"]),
]


def test_a_pipe_gets_each_row_on_one_line():
    assert lay_out(TASKS, None) == [
        "TASK              HOST                      VERSION   PORTS  MESSAGE",
        "web.0123456789ab  ip-10-0-0-1.ec2.internal  626dc774  -      -",
        "web.ba9876543210  ip-10-0-0-2.ec2.internal  626dc774  -      " + TASKS[-1].cells[1],
    ]


def test_the_last_column_wraps_while_it_has_room():
    assert lay_out(TASKS, 80) == [
        "TASK              HOST                      VERSION   MESSAGE",
        "web.0123456789ab  ip-10-0-0-1.ec2.internal  626dc774  -",
        "web.ba9876543210  ip-10-0-0-2.ec2.internal  626dc774  its health check failed:",
        "                                                      the connection was refused",
    ]


def test_then_it_goes_under_its_row_and_what_every_row_shares_is_said_once():
    assert lay_out(TASKS, 45) == [
        "TASK              HOST",
        "web.0123456789ab  ip-10-0-0-1.ec2.internal",
        "web.ba9876543210  ip-10-0-0-2.ec2.internal",
        "  message: its health check failed: the",
        "    connection was refused",
        "in every row: version 626dc774",
    ]


_CELLS = st.lists(st.text("ab語", min_size=1, max_size=18), max_size=6).map(" ".join)


@given(st.lists(st.lists(_CELLS, min_size=3, max_size=3), min_size=1, max_size=9))
def test_any_table_fits_80_columns_with_every_word_whole(cells):
    lines = lay_out([Column(f"h{n}", column) for n, column in enumerate(cells)], 80)
    assert max(map(cell_len, lines)) <= 80
    words = {word for column in cells for cell in column for word in cell.split()}
    assert words <= set(" ".join(lines).replace(";", "").split())
