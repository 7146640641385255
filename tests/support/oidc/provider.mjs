// oidc-provider on loopback. Each line of stdin changes its settings, and is answered by a line on stdout.
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { CERTIFICATE, KEY } = process.env;
const settings = { accounts: {}, keys: [], clients: [], down: false, idToken: null, refreshTokens: true, refreshError: null };
const seen = { refreshes: 0, keyFetches: 0 };
const stored = new Map();
let provider;

// Codes, grants and refresh tokens outlive a change of keys, as they do in a provider's database.
class Adapter {
  constructor(kind) { this.kind = kind; }
  async upsert(id, payload) { stored.set(`${this.kind}:${id}`, payload); }
  async find(id) { return stored.get(`${this.kind}:${id}`); }
  async findByUid(uid) { return [...stored.values()].find((each) => each.kind === this.kind && each.uid === uid); }
  async consume(id) { (await this.find(id)).consumed = Math.floor(Date.now() / 1000); }
  async destroy(id) { stored.delete(`${this.kind}:${id}`); }
  async revokeByGrantId(grant) { stored.forEach((each, key) => each.grantId === grant && stored.delete(key)); }
}

function build() {
  const made = new Provider(issuer, {
    adapter: Adapter,
    jwks: { keys: settings.keys },
    clients: settings.clients,
    cookies: { keys: ["only for tests"] },
    claims: { email: ["email", "email_verified"], groups: ["groups"] },
    pkce: { required: () => true },
    rotateRefreshToken: true,
    issueRefreshToken: (_, client, code) => settings.refreshTokens && code.scopes.has("offline_access"),
    ttl: Object.fromEntries(["AccessToken", "Grant", "IdToken", "Interaction", "RefreshToken", "Session"].map((kind) => [kind, 3600])),
    // Its own pages fetch fonts from the internet.
    features: { devInteractions: { enabled: false } },
    renderError: (context, error) => { context.body = error; },
    findAccount: (_, id) => settings.accounts[id] && { accountId: id, claims: () => ({ sub: id, ...settings.accounts[id] }) },
  });
  made.use(async (context, next) => {
    // Another provider's way of saying no. It comes first, so that the refresh token is not spent.
    if (settings.refreshError && context.path === "/token") {
      [context.status, context.body] = settings.refreshError;
      return;
    }
    await next();
    if (context.oidc?.params?.grant_type === "refresh_token") seen.refreshes++;
    if (context.oidc?.route === "jwks") seen.keyFetches++;
    if (settings.idToken && context.body?.id_token) context.body.id_token = settings.idToken;
  });
  return made;
}

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><label>Account <input name="account"></label><button>Continue</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  if (!settings.accounts[accountId]) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

function serve(request, response) {
  if (settings.down) return request.destroy();
  return request.url.startsWith("/interaction/") ? interact(request, response) : provider.callback()(request, response);
}

const server = CERTIFICATE ? https.createServer({ cert: readFileSync(CERTIFICATE), key: readFileSync(KEY) }, serve) : http.createServer(serve);
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `${CERTIFICATE ? "https" : "http"}://127.0.0.1:${server.address().port}`;

for await (const line of createInterface({ input: process.stdin })) {
  const changes = JSON.parse(line);
  Object.assign(settings, changes);
  if (changes.keys || changes.clients) provider = build();
  console.log(JSON.stringify({ issuer, ...seen }));
}
process.exit();
