"""Other local losses under FedCART's classifier refinement."""

from .fedmart import FedMART
from .fedtaet import FedTAET
from .fedtrades import FedTRADES
from .refinement import Refinement


class MARTFedCART(Refinement, FedMART):
    """MART on the clients, FedCART's refinement on the server."""

    name = "mart-fedcart"
    version = 1


class TAETFedCART(Refinement, FedTAET):
    """TAET on the clients, FedCART's refinement on the server."""

    name = "taet-fedcart"
    version = 1


class TRADESFedCART(Refinement, FedTRADES):
    """TRADES on the clients, FedCART's refinement on the server."""

    name = "trades-fedcart"
    version = 1
