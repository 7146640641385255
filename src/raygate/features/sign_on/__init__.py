"""Single sign-on through an OIDC provider."""
