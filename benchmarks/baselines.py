"""What a user would write without this project: models as research code has them, and plain loops."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

EPS, STEP = 8 / 255, 2 / 255


class PlainCNN(nn.Module):
    """CalFAT's CNN, in the usual order of layers and the usual memory layout."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            nn.Conv2d(3, 128, 3),
            nn.Conv2d(128, 128, 3),
            nn.Conv2d(128, 128, 3),
        )
        self.pool = nn.MaxPool2d(2, 2)
        self.fc = nn.Linear(128 * 4 * 4, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(functional.relu(self.conv1(x)))
        x = self.pool(functional.relu(self.conv2(x)))
        return self.fc(functional.relu(self.conv3(x)).view(-1, 128 * 4 * 4))  # type: ignore[no-any-return]


class PlainResNet(nn.Module):
    """torchvision's ResNet-18 with the usual changes for CIFAR: a 3×3 stem and no first pooling."""

    def __init__(self, classes: int = 10) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.network = resnet18(num_classes=classes)
        self.network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.network.maxpool = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network((x - 0.5) * 4)
        return logits


def margin_attack(model: nn.Module, x: Tensor, y: Tensor, steps: int = 20) -> Tensor:
    adversarial = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(steps):
        logits = model(adversarial.requires_grad_())
        true = functional.one_hot(y, logits.shape[1])
        loss = ((logits - 1e4 * true).max(1).values - (logits * true).sum(1)).sum()
        adversarial = _step(adversarial, loss, x)
    return adversarial


def _step(adversarial: Tensor, loss: Tensor, x: Tensor) -> Tensor:
    moved = adversarial.detach() + STEP * torch.autograd.grad(loss, adversarial)[0].sign()
    return torch.min(torch.max(moved, x - EPS), x + EPS).clamp(0, 1)


class Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        from torchvision import transforms

        self.images, self.labels = images.permute(0, 2, 3, 1).numpy(), labels.tolist()
        crop, flip = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([transforms.ToPILImage(), crop, flip, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


def fedpgd_loss(model: nn.Module, x: Tensor, y: Tensor, counts: Tensor) -> Tensor:
    model.eval()
    adversarial = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(10):
        adversarial = _step(adversarial, functional.cross_entropy(model(adversarial.requires_grad_()), y), x)
    return functional.cross_entropy(model.train()(adversarial), y)


def calfat_loss(model: nn.Module, x: Tensor, y: Tensor, counts: Tensor) -> Tensor:
    """As TRADES' code and its descendants do, the attack computes the clean logits again at every step."""
    model.eval()
    prior, adversarial = counts.clamp_min(1).log(), x + 0.001 * torch.randn_like(x)
    for _ in range(10):
        log_q = (model(adversarial.requires_grad_()) + 0.1 * prior).log_softmax(1)
        divergence = functional.kl_div(log_q, (model(x) + 0.1 * prior).softmax(1), reduction="sum")
        adversarial = _step(adversarial, divergence, x)
    return functional.cross_entropy(10 * model.train()(adversarial) + prior, y)


def plain_round(model: nn.Module, clients: list[Images], method: str, device: torch.device) -> None:
    loss_of, states = {"fedpgd": fedpgd_loss, "calfat": calfat_loss}[method], []
    for data in clients:
        local = copy.deepcopy(model)
        optimizer = torch.optim.SGD(local.parameters(), 0.01, momentum=0.9, weight_decay=2e-3)
        counts = torch.tensor(data.labels).bincount(minlength=10).to(device)
        for x, y in DataLoader(data, batch_size=128, shuffle=True):
            loss = loss_of(local, x.to(device), y.to(device), counts)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        states.append(local.state_dict())
    model.load_state_dict({key: sum(state[key] for state in states) / len(states) for key in states[0]})
