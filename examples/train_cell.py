"""Trains a cell of one's own through `Recurrent`, to recall the one marked symbol of each sequence.

python examples/train_cell.py
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastrnn.nn import Recurrent

SYMBOLS, WIDTH, LONGEST, BATCH = 8, 32, 20, 64


class MinimalGatedUnit(nn.Module):
    """Zhou et al., 2016: one gate both resets and updates the state. Here its candidate is normalised too."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = nn.Linear(input_size + hidden_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)
        nn.init.constant_(self.gate.bias, -2)  # It starts by keeping most of its state.

    def initial_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.gate.out_features)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        f = torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        h = torch.lerp(h, torch.tanh(self.norm(self.candidate(torch.cat([x, f * h], 1)))), f)
        return h, h


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * SYMBOLS, WIDTH)
        self.rnn = Recurrent(MinimalGatedUnit(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        _, h = self.rnn(self.embedding(tokens), lengths=lengths)  # h is taken at each sequence's own end.
        return self.head(h)


def draw_batch(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens [T,B], lengths [B] and answers [B]. A marked symbol's token is SYMBOLS higher."""
    tokens = torch.randint(SYMBOLS, (LONGEST, BATCH))
    lengths = torch.randint(LONGEST // 2, LONGEST + 1, (BATCH,))
    marked = (torch.rand(BATCH) * lengths).long(), torch.arange(BATCH)
    answers = tokens[marked]
    tokens[marked] += SYMBOLS
    return tokens.to(device), lengths, answers.to(device)


def train(steps: int = 100, device: str = "cpu") -> list[float]:
    """Returns each step's loss."""
    torch.manual_seed(0)
    model, losses = Model().to(device), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    tokens, lengths, _ = draw_batch(device)
    print("back end:", model.rnn.backend(model.embedding(tokens), lengths=lengths))
    for step in range(1, steps + 1):
        tokens, lengths, answers = draw_batch(device)
        logits = model(tokens, lengths)
        loss = F.cross_entropy(logits, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0:
            print(f"step {step}: loss {losses[-1]:.3f}, accuracy {(logits.argmax(1) == answers).float().mean():.0%}")
    return losses


if __name__ == "__main__":
    train(device="cuda" if torch.cuda.is_available() else "cpu")
