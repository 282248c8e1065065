"""Adaptation in the output space, against a discriminator."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vegseg.training.adaptation.adapter import Adapter
from vegseg.training.module import Batch, SegmentationModule


class Adversarial(Adapter):
    """Output-space adversarial adaptation, as in UGSNet and AdaptSegNet.

    Args:
        model: The model.
        weight: The weight of the adversarial loss.
        **options: For `Adapter`.
    """

    def __init__(self, model: SegmentationModule, *, weight: float = 0.001, **options: Any) -> None:
        super().__init__(model, **options)
        widths = (len(model.schema.classes), 64, 128, 256, 512, 1)
        layers = [layer for pair in pairwise(widths) for layer in (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2))]
        self.discriminator, self.weight = nn.Sequential(*layers[:-1]), weight

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the model's groups, and the discriminator's with its own learning rate."""
        discriminator_group = {
            "params": list(self.discriminator.parameters()),
            "lr": 1e-4,
            "betas": (0.9, 0.99),
            "weight_decay": 0,
        }
        return [*super().parameter_groups(), discriminator_group]

    def target_loss(self, target: Batch, source: Batch) -> Tensor:
        """Return the model's adversarial loss plus the discriminator's. Each reaches only its own weights.

        Args:
            target: The batch of the target domain.
            source: The batch of the source domain, with its ``logits``.
        """
        source_maps = source["logits"].detach().softmax(dim=1) * source["valid"][:, None]
        target_maps = self.model.output(target).logits.float().softmax(dim=1) * target["valid"][:, None]
        detached_weights = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
        adversarial_loss = functional.softplus(
            torch.func.functional_call(self.discriminator, detached_weights, target_maps).float()
        ).mean()
        domain_logits = self.discriminator(source_maps).float(), -self.discriminator(target_maps.detach()).float()
        return (
            self.weight * adversarial_loss
            + (functional.softplus(domain_logits[0]).mean() + functional.softplus(domain_logits[1]).mean()) / 2
        )
