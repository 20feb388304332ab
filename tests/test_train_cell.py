import math

from examples import train_cell


def test_the_loss_falls(hardware, capsys):
    losses = train_cell.train(steps=50, device=hardware)
    assert losses[0] > 0.9 * math.log(train_cell.SYMBOLS) and max(losses[-5:]) < 0.3
    assert "back end: pytorch" not in capsys.readouterr().out
