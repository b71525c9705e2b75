import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation_checks
from tilefuse.ops.dino_loss import from_logits
from tilefuse.ops.library import Kernel, detached
from tilefuse.reference.ibot_loss import mean_over_images
from tilefuse.utils.dtypes import empty_float32


def ibot_loss(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    mask: Tensor | None = None,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """iBOT's self-distillation loss on masked patches, without storing a softmax.

        targets = ((teacher - center) / teacher_temperature).softmax(-1)
        F.cross_entropy(student / student_temperature, targets)

    Only `student` gets a gradient. The three tensors may differ in dtype. Two numbers per row are saved for
    the backward pass, which reads `teacher` and `center` again: update them afterwards, or out of place.

    Paper: Zhou et al., 2022, "iBOT: Image BERT Pre-Training with Online Tokenizer".

    Args:
        student: (N, K), the logits of the masked patches only, in the order of `logits[mask]`.
        teacher: (N, K), likewise.
        center: (K,), subtracted from the teacher's logits.
        mask: (B, L) or (B, H, W), bool or 0 and 1, true at exactly N patches. With it, the loss is the mean
            over the B images of each image's mean, and an image with no masked patch counts as 0. Without
            it, the loss is the mean over the patches.
        student_temperature: as in `dino_loss`.
        teacher_temperature: as in `dino_loss`.
        group: as in `dino_loss`.

    Returns:
        The loss, in float32 (float64 for float64 inputs). It is 0 if N = 0.

    Example:
        >>> import torch, tilefuse
        >>> mask = torch.tensor([[True, False, True], [False, True, False]])
        >>> student, teacher = torch.zeros(2, 3, 100), torch.randn(2, 3, 100)
        >>> loss = tilefuse.ibot_loss(student[mask], teacher[mask], torch.zeros(100), mask)
        >>> round(loss.item(), 3)  # a uniform student costs log(100)
        4.605
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "N", "K")
    arguments.floats("teacher", teacher, "N", "K")
    arguments.floats("center", center, "K")
    distillation_checks.check_mask(arguments, mask)
    temperatures = distillation_checks.temperatures(student_temperature, teacher_temperature, student)

    backend = backends.choose("ibot_loss", student, teacher, center)
    if backend == "reference":
        return reference.ibot_loss(
            student,
            teacher,
            center,
            mask,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            group=group,
        )
    divisor = student.shape[0] if mask is None and group is None else None
    constants = detached(teacher)[None], detached(center), *temperatures
    losses, _ = from_logits(student[None], *constants, False, divisor, backend)
    if backend == "triton" and mask is not None and group is None:  # a third as many launches
        return losses.dot(patch_weights(detached(mask), student.shape[0], mask.shape[0], backend))
    return mean_over_images(losses, mask, group) if divisor is None else losses


# Triton only. mask (B, ...) -> (N,): for each masked patch, 1 / (masked patches in its image * divisor).
patch_weights = Kernel(
    "patch_weights(Tensor mask, SymInt patches, SymInt divisor, str backend) -> Tensor",
    "ibot_loss.patch_weights",
    lambda mask, patches, *_: empty_float32(mask, patches),
)
