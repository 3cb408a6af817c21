"""np.random.RandomState (MT19937), with a state per world. numba's has one state per thread."""

import numpy as np

from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.world import World


@jit
def seed_rng(world: World, seed: int) -> None:
    """RandomState(seed), for a seed of 32 bits."""
    for i in range(624):
        world.rng_state[i] = seed
        seed = (1812433253 * (seed ^ seed >> 30) + i + 1) & 0xFFFFFFFF
    world.rng_index = 624


@jit
def sample_words(world: World, count: int) -> np.ndarray:
    """Return the generator's next `count` outputs, of 32 bits each."""
    words = np.empty(count, np.uint32)
    filled = 0
    while filled < count:
        if world.rng_index == 624:
            twist_state(world.rng_state)
            world.rng_index = 0
        source = world.rng_state[world.rng_index :]
        target = words[filled:]
        length = min(len(source), len(target))
        for i in range(length):
            y = source[i] ^ source[i] >> 11
            y ^= y << 7 & 0x9D2C5680
            y ^= y << 15 & 0xEFC60000
            target[i] = y ^ y >> 18
        filled += length
        world.rng_index += length
    return words


@jit
def twist_state(state: np.ndarray) -> None:
    def mix_words(high: int, low: int) -> int:
        return (high & 0x80000000 | low & 0x7FFFFFFF) >> 1 ^ (low & 1) * 0x9908B0DF

    for i in range(227):
        state[i] = state[i + 397] ^ mix_words(state[i], state[i + 1])
    for i in range(227, 623):
        state[i] = state[i - 227] ^ mix_words(state[i], state[i + 1])
    state[623] = state[396] ^ mix_words(state[623], state[0])


@jit
def sample_uniforms(world: World, count: int) -> np.ndarray:
    words = sample_words(world, 2 * count)
    samples = np.empty(count)
    for i in range(count):
        high = np.int32(words[2 * i] >> 5)
        low = np.int32(words[2 * i + 1] >> 6)
        samples[i] = (high * 2.0**26 + low) / 2**53
    return samples


@jit
def sample_uniform(world: World) -> float:
    return sample_uniforms(world, 1)[0]


@jit
def sample_integer(world: World, high: int) -> int:
    """randint(0, high), by rejection sampling on the fewest bits that suffice."""
    if high <= 1:
        return 0
    mask = 0
    while mask < high - 1:
        mask = 2 * mask + 1
    sample = high
    while sample >= high:
        sample = sample_words(world, 1)[0] & mask
    return sample
