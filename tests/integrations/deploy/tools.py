"""The packages from conda-forge that these tests use."""

HELM_4 = "kubernetes-helm=4.2.0"
HELM_3 = "kubernetes-helm=3.19.0"
KUBERNETES = "kubernetes-server=1.34.3"
COMPOSE = "docker-compose=5.5.1"
