"""The ways in which a module can reach its own layers other than through `self`."""

import weakref
from functools import partial

NET, FEATURES = None, {}


def by_closure(nn, net):
    nn.hook(net.first, lambda module, inputs, y: net.kept.update(skip=y))
    return lambda x: net.second(net.first(x)) + net.kept["skip"]


def by_default_arguments(nn, net):
    nn.hook(net.first, lambda module, inputs, y, *, kept=net.kept: kept.update(skip=y))
    return lambda x, own=net: own.second(own.first(x)) + own.kept["skip"]


def by_partial(nn, net):
    def block(layers, x):
        return layers[1](y := layers[0](x)) + y

    return partial(lambda call, x: call(x), partial(lambda x: block((net.first, net.second), x)))


def by_builtin_method(nn, net):
    net.found = []
    append = net.found.append
    nn.hook(net.first, lambda module, inputs, y: append(y))
    return lambda x: net.second(net.first(x)) + net.found.pop()


def by_nonlocal(nn, net):
    last = None

    def hook(module, inputs, y):
        nonlocal last
        last = y

    nn.hook(net.first, hook)
    return lambda x: net.second(net.first(x)) + last


def by_globals(nn, net):
    global NET
    FEATURES.clear()
    NET, net.kept = net, FEATURES
    nn.hook(net.first, lambda module, inputs, y: FEATURES.update(skip=y))
    return lambda x: NET.second(NET.first(x)) + NET.kept["skip"]


def by_weak_reference(nn, net):
    owner = weakref.ref(net)
    return lambda x: owner().second(owner().first(x))


def by_its_class(nn, net):
    first, second = net.first, net.second

    class Block(nn.Module):
        def forward(self, x):
            return self.both(x)

        def both(self, x):
            return second(first(x))

    return Block()


WAYS = [
    *(by_closure, by_default_arguments, by_partial, by_builtin_method, by_nonlocal, by_globals),
    *(by_weak_reference, by_its_class),
]
