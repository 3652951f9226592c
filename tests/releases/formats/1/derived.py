from scales import SCALE

from bench.trainers.fedmart import FedMART
from bench.trainers.refinement import Refinement


class Derived(Refinement, FedMART):
    name = "derived"

    def loss(self, model, batch, client):
        return SCALE * super().loss(model, batch, client)
