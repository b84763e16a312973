"""`autotune.jit` in the hands of other libraries. Skipped without the `libraries` extra."""

import jax
import jax.numpy as jnp
import pytest
from serving import assert_same, density, points, run

import autotune

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = points()


def test_an_optax_and_flax_training_step():
    linen, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    from flax.training.train_state import TrainState

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.gelu(linen.LayerNorm()(linen.Dense(512)(x)))
            return linen.Dense(10)(linen.Dropout(0.1, deterministic=False)(x))

    def step(state, key, x, labels):
        def loss(params):
            logits = state.apply_fn(params, x, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    def train(jit):
        model, fast = Model(), jit(step, donate_argnums=0)
        params = model.init(jax.random.key(0), X)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
        losses = []
        for i in range(4):
            state, value = fast(state, jax.random.key(i), X, jnp.arange(256) % 10)
            losses.append(value)
        return losses

    assert_same(run(train, autotune.jit), train(jax.jit))


def test_a_mutated_nnx_model_is_reported():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def update(model):
        model.bias[...] += 1

    def split_update(graph, state):
        update(merged := nnx.merge(graph, state))
        return nnx.state(merged)

    with pytest.warns(autotune.AutotuneWarning, match="update changes a Flax NNX object"):
        autotune.jit(update)(model)
    assert_same(autotune.jit(lambda model: model(X))(model), model(X))
    assert autotune.jit(lambda model: update(model) or model)(model).bias[0] == 1
    assert autotune.jit(split_update)(*nnx.split(model))["bias"][0] == 1


def test_a_numpyro_likelihood():
    numpyro = pytest.importorskip("numpyro")
    from numpyro import distributions, infer

    def potential(jit):
        likelihood = jit(lambda width: jnp.log(density(X, width)).sum())

        def model():
            numpyro.factor("data", likelihood(numpyro.sample("width", distributions.LogNormal())))

        chains = infer.MCMC(
            infer.HMC(model, step_size=0.01, num_steps=2, trajectory_length=None),
            num_warmup=0,
            num_samples=3,
            num_chains=2,
            chain_method="vectorized",
            progress_bar=False,
        )
        chains.run(jax.random.key(0))
        energy = jit(lambda z: infer.util.potential_energy(model, (), {}, {"width": z}))
        return chains.get_samples(), energy(0.1), jit(jax.grad(energy))(0.1)

    assert_same(run(potential, autotune.jit), potential(jax.jit))


def test_a_diffrax_vector_field():
    diffrax = pytest.importorskip("diffrax")

    def solve(jit):
        term = diffrax.ODETerm(jit(lambda t, y, width: -y * density(y, width)[:, None]))

        def end(width):
            return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, X, width).ys

        return end(0.5), jax.grad(lambda width: jnp.square(end(width)).sum())(0.5), jit(end)(0.5)

    assert_same(run(solve, autotune.jit), solve(jax.jit))
