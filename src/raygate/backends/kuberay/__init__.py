"""Clusters as KubeRay's RayCluster objects, under Kueue where it is installed."""
