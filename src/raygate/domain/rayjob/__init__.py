"""Converts a KubeRay RayJob to a job's spec. Each field is used, ignored with a remark, or refused."""
