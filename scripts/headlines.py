"""The headline results that front_page.py writes, computed from the recorded runs."""

from typing import NamedTuple

from lungbook.book.recorded import load_record

NEGATIVES_PER_SCAN = 619
"""The mean number of negative candidates per scan in LUNA16."""
NNDETECTION_CPM = 0.93
"""Published by Baumgartner et al. (2021)."""
HELD_OUT_CORRUPTIONS = ("warp", "stairs", "denoised", "rings", "posterised")


class Headline(NamedTuple):
    """A row of the front pages' table, and the page that it links to."""

    question: str
    answer: str
    page: str


def compute_headlines() -> list[Headline]:
    """Compute the headline results.

    Returns:
        The table's rows in order.
    """
    return [
        *_summarise_classifiers(),
        _summarise_readers(),
        *_summarise_adaptation(),
        _summarise_label_noise(),
        *_summarise_screening(),
        *_summarise_emphysema(),
    ]


def _summarise_classifiers() -> list[Headline]:
    run, slices = load_record("comparison-luna16-3d"), load_record("comparison-luna16-slices")

    def format_error(model: str, condition: str = "given") -> str:
        spec = ".1%" if condition == "given" else "+.1%"
        return format(run.get_estimate(model, "balanced_error", condition), spec)

    false_positives = NEGATIVES_PER_SCAN * (
        1 - slices.get_estimate("recommended", "specificity").value
    )
    equal_budget = run.get_estimate("architecture", "balanced_error", "minus resnet_3d")
    gain_3d = run.get_estimate("resnet_3d", "balanced_error", "minus resnet_2d")
    return [
        Headline(
            "How well can a network tell a nodule?",
            f"Our CNN has a balanced error of {format_error('recommended')}. On single slices of "
            f"harder candidates it has {slices.get_estimate('recommended', 'balanced_error'):.1%}; "
            f"in a whole scan, that would be some {false_positives:.0f} false positives.",
            "comparison_better",
        ),
        Headline(
            "Does it beat the paper's ResNet?",
            f"{equal_budget.verdict('No', 'Yes', 'Not clearly')}, on an equal budget: the errors "
            f"differ by {equal_budget:+.1%}. With three times the steps, they differ by "
            f"{format_error('recommended', 'minus resnet_3d')}.",
            "comparison_better",
        ),
        Headline(
            "Does 3D beat 2D?",
            f"{gain_3d.verdict('No', 'Yes', 'Not clearly')}. It changes the ResNet's error by "
            f"{gain_3d:+.1%}. That is against the paper's sagittal slice; the axial one changes "
            f"the 2D AlexNet's by {format_error('alexnet_2d, axial plane', 'minus alexnet_2d')}.",
            "comparison",
        ),
    ]


def _summarise_readers() -> Headline:
    run, others = load_record("radiologists-luna16-3d"), "LIDC's other readers"
    return Headline(
        "Is it surprising that 69% of a network's errors get a new label when re-read?",
        "50% is the wrong yardstick: in a simulation with honest readers, a perfect network gives "
        f"{run.get_estimate('perfect', 'mismatch_rate', 'null').value:.0%}. On a related task, "
        "suspicion of cancer, LIDC's radiologists change "
        f"{run.get_estimate('resnet_3d', 'mismatch_rate', others):.0%} of the errors and "
        f"{run.get_estimate('controls', 'mismatch_rate', others):.0%} of the controls.",
        "radiologists",
    )


def _summarise_adaptation() -> list[Headline]:
    run = load_record("adaptation-luna16-3d")

    def format_accuracy(model: str, site: str) -> str:
        return f"{run.get_estimate(model, 'balanced_accuracy', site):.0%}"

    rows = run.select_results("balanced_accuracy", condition=None)
    held_out = rows[rows["condition"].str.fullmatch(rf"({'|'.join(HELD_OUT_CORRUPTIONS)}) [\d.]+")]
    mean = held_out.groupby("model")["value"].mean()
    pepper, makers = "figure 7, pepper 0.5", "GE to Siemens and Philips"
    return [
        Headline(
            "Do ten labels adapt a network to a new scanner?",
            "With half the voxels dead, the memory network has a balanced accuracy of "
            f"{format_accuracy('resnet_mann', pepper)} with ten labels. The ResNet that feeds it "
            f"has {format_accuracy('resnet', pepper)} with none.",
            "adaptation",
        ),
        Headline(
            "Does imitating the scanner?",
            "There, where it can draw the change, it has "
            f"{format_accuracy('imitation', 'pepper 0.5')}, against "
            f"{format_accuracy('robust', 'pepper 0.5')} for robust training. At five blind sites "
            f"it averages {mean['imitation']:.0%}, and doing nothing {mean['frozen']:.0%}. Under "
            f"the one real shift, between makers, it has {format_accuracy('imitation', makers)}, "
            f"and doing nothing {format_accuracy('frozen', makers)}.",
            "adaptation_better",
        ),
    ]


def _summarise_label_noise() -> Headline:
    run = load_record("noisy-labels-luna16-3d")
    precision = run.select_results("average_precision", condition=None).set_index(
        ["condition", "model"]
    )
    hard, real = precision["value"]["20% by difficulty"], precision["value"]["one radiologist"]
    return Headline(
        "Can wrong labels be found?",
        f"On training patients, cleanlab's average precision is {hard['cleanlab']:.2f} for flips "
        f"of hard cases, and {real['cleanlab']:.2f} for real disagreement. The paper's method has "
        f"{hard['idf']:.2f} and {real['idf']:.2f}.",
        "noisy_labels",
    )


def _summarise_screening() -> list[Headline]:
    cubes, scans = load_record("measuring-luna16-cubes"), load_record("your-scan-lidc-test-scans")

    def count_reported(metric: str, condition: str = "given") -> str:
        estimate = scans.get_estimate("recommended", metric, condition)
        return f"{estimate.value * estimate.n:.0f} of {estimate.n}"

    return [
        Headline(
            "Can a network measure a nodule?",
            "On `luna16-cubes`, a U-Net's diameter is "
            f"{cubes.get_estimate('unet', 'error_mm'):.2f} mm from the radiologists'. "
            "One radiologist's is "
            f"{cubes.get_estimate('radiologist', 'error_mm'):.2f} mm from the others', which is a "
            "noisier truth.",
            "measuring",
        ),
        Headline(
            "How many nodules does `scan` find?",
            f"On 21 held-out scans its reports hold {count_reported('found_in_report')}, with "
            f"{scans.get_estimate('recommended', 'false_in_report').value:.1f} false "
            f"positives per scan: {count_reported('sensitivity', 'under 6 mm')} under 6 mm, and "
            f"{count_reported('sensitivity', 'ground-glass')} of ground glass. Its CPM there is "
            f"{scans.get_estimate('recommended', 'cpm').value:.2f}. On all 888 scans of LUNA16, "
            f"a harder test, nnDetection has {NNDETECTION_CPM}.",
            "your_scan",
        ),
    ]


def _summarise_emphysema() -> list[Headline]:
    pair, chests = load_record("densitometry-two-kernels"), load_record("emphysema-semi-synthetic")
    raw = pair.select_results("laa950", "as it is", None)["value"]
    normalised = pair.select_results("laa950_normalised", "as it is", None)["value"]
    return [
        Headline(
            "Does a measure of emphysema survive the scanner?",
            f"One patient's LAA-950 is {raw[0]:.1%} or {raw[1]:.1%} by the kernel alone. "
            f"Normalised, it is {normalised[0]:.1%} or {normalised[1]:.1%}. That pair helped "
            "to set the method.",
            "densitometry",
        ),
        Headline(
            "Does the Conv-LSTM see emphysema?",
            "We had no labelled patients. On real lungs with **drawn** disease, its AUC is "
            f"{chests.get_estimate('conv_lstm', 'auc'):.2f}. A 3D CNN has "
            f"{chests.get_estimate('cnn_3d', 'auc'):.2f}, and the normalised LAA-950 "
            f"{chests.get_estimate('laa950_normalised', 'auc'):.2f}.",
            "emphysema",
        ),
    ]
