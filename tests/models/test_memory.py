import math

import numpy as np
import pytest
import torch

import lungbook
from lungbook import InputError, MemoryNetwork, fit_memory_network
from lungbook.models.memory import read_memory, select_least_used, write_memory
from lungbook.training.episodes import Episodes, sample_episodes


def make_clusters(classes=2, count=300):
    label = np.arange(count) % classes
    return np.random.default_rng(0).normal(size=(count, 12)) + 6 * np.eye(12)[label], label


def test_read_and_write_match_known_values():
    slots = torch.tensor([[[1.0, 0], [0, 2], [5, 5]]])
    free = select_least_used(torch.tensor([[3.0, 2, 1]]), heads=1)
    last_read, add = torch.tensor([[[0.5, 0.5, 0]]]), torch.tensor([[[0.0, 8]]])
    memory, written = write_memory(slots, add, last_read, free, torch.tensor(0.25).logit())
    # The third slot is the least used: it is cleared, and gets three quarters of the write.
    torch.testing.assert_close(written, torch.tensor([[[0.125, 0.125, 0.75]]]))
    torch.testing.assert_close(memory, torch.tensor([[[1.0, 1], [0, 3], [0, 6]]]))
    similarity = np.array([math.exp(1 / math.sqrt(2)), math.e, math.e])
    weights = similarity / similarity.sum()
    reading, read_weights = read_memory(memory, torch.tensor([[[0.0, 2]]]))
    assert read_weights.ravel().tolist() == pytest.approx(weights)
    assert reading.ravel().tolist() == pytest.approx([weights[0], weights @ [1, 3, 6]])


def test_usage_decays_and_read_vector_feeds_controller():
    network, x, label = MemoryNetwork(5, hidden=8), torch.randn(1, 5), torch.zeros(1, 2)
    _, before = network.step(x, label, network._make_initial_state(x))
    _, after = network.step(x, label, before)
    used = (after.read_weights + after.write_weights).sum(1)
    torch.testing.assert_close(after.usage, 0.95 * before.usage + used)
    _, other = network.step(x, label, before._replace(reading=before.reading + 1))
    assert not torch.allclose(other.hidden, after.hidden)


@pytest.mark.parametrize("heads", [0, 4])
def test_logits_depend_only_on_earlier_labels(heads):
    torch.manual_seed(0)
    network = MemoryNetwork(5, hidden=8, heads=heads)
    inputs, labels = torch.randn(1, 8, 5), torch.zeros(1, 8)
    for step in range(8):
        changed = labels.clone()
        changed[0, step] = 1
        is_changed = (network(inputs, changed) != network(inputs, labels))[0].any(1)
        assert is_changed.tolist() == [later > step for later in range(8)]


def test_query_equals_next_episode_step():
    network = MemoryNetwork(5, hidden=8)
    inputs, labels = torch.randn(3, 11, 5), torch.randint(2, (3, 11))
    logits, states = network.run(inputs, labels)
    query_logits = network.classify_queries(states[9], labels[:, 9], inputs[:, 10])
    torch.testing.assert_close(query_logits.diagonal().T, logits[:, 10])


def test_instance_is_counted_per_class():
    label = np.array([[1, 1, 0, 1, 0]])
    assert Episodes(label, label, label).instance.tolist() == [[1, 2, 1, 3, 2]]


def test_memory_network_learns_shuffled_labels(tmp_path):
    inputs, label = make_clusters()
    model = fit_memory_network(torch.tensor(inputs), label, steps=120, validation=(inputs, label))
    episodes = sample_episodes(label, 200, np.random.default_rng(0))
    is_correct = model.evaluate_episodes(inputs, episodes)
    assert model.learnt
    assert is_correct[:, 0].mean() == pytest.approx(0.5, abs=0.1)
    assert is_correct[episodes.instance == 5].mean() > 0.95
    assert model.history.validation["accuracy"].iloc[-1] > 0.95

    swapped = model(inputs[:6], 1 - label[:6], inputs)
    assert np.mean((swapped > 0.5) != label) > 0.95
    lungbook.save_model(model, tmp_path / "model")
    loaded = lungbook.load_model(tmp_path / "model")
    assert loaded.learnt
    assert loaded(inputs[:6], 1 - label[:6], inputs) == pytest.approx(swapped)
    with pytest.raises(InputError, match="12 features per case"):
        model(inputs[:6], label[:6], inputs[:, :5])
    with pytest.raises(InputError, match="still at chance level"):
        lungbook.inconsistency_density(0 * inputs, label, steps=50)


def test_memory_network_supports_three_classes():
    inputs, label = make_clusters(3)
    model = fit_memory_network(inputs, label, steps=50, shuffle=False)
    assert np.mean(model(inputs[:3], label[:3], inputs).argmax(1) == label) > 0.9


def test_inconsistency_density_flags_flipped_labels():
    label = np.arange(140) % 2
    # Every feature separates the classes, so the network converges in few steps.
    inputs = np.random.default_rng(0).normal(6 * label[:, None], 1, (len(label), 8))
    flipped = np.arange(len(label)) % 7 == 0
    result = lungbook.inconsistency_density(inputs, label ^ flipped, steps=120)
    assert result["flagged"][flipped].all()
    assert result["inconsistency"][flipped].min() > result["inconsistency"][~flipped].quantile(0.95)
    assert result["flagged"][~flipped].mean() < 0.4
