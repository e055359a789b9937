"""An ordinary PyTorch image classifier. Only the import of DataLoader is shmres's.

python classify_images.py /usr/share/datasets/fashion-mnist

Kill one of its workers while it runs: another takes over, and no image is lost or repeated.
"""

import argparse
from pathlib import Path

import torch
from mnist_files import CLASSES, SIDE, open_split, read_all
from torch import nn
from tqdm import tqdm

from shmres.torch import DataLoader


class Images(torch.utils.data.Dataset):
    def __init__(self, folder: Path, split: str, flips: bool = False):
        images, labels = map(read_all, open_split(folder, split))
        self.images, self.labels = images.reshape(-1, 1, SIDE, SIDE), labels[:, 0]
        self.flips = flips

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index]) / 255
        if self.flips and torch.rand(()) < 0.5:
            image = image.flip(-1)
        return image, int(self.labels[index])


def small_network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (SIDE // 4) ** 2, CLASSES),
    )


@torch.no_grad()
def accuracy(model, loader):
    right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in loader)
    return right / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the four files of Fashion-MNIST")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    torch.manual_seed(0)
    images = Images(options.folder, "train", flips=True)
    train = DataLoader(images, 128, shuffle=True, num_workers=options.workers)
    test = DataLoader(Images(options.folder, "t10k"), 1000)
    model = small_network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(options.epochs):
        bar = tqdm(train, f"epoch {epoch}", unit="batch")
        for batch, labels in bar:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        print(f"accuracy {accuracy(model, test):.3f}")


if __name__ == "__main__":
    main()
