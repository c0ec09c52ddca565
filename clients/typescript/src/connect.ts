import { readFileSync } from "node:fs";

import type { Interceptor, Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

/** How to reach a service. With nothing set, a connection is plain and has no token. */
export interface Access {
  /** Sent with every call. */
  token?: string | undefined;
  /** Turns TLS on, as does any setting below. */
  tls?: boolean | undefined;
  /** The PEM certificates to trust, in place of Node's own. */
  caFile?: string | undefined;
  /** With `keyFile`, the caller's identity, for mutual TLS. */
  certFile?: string | undefined;
  keyFile?: string | undefined;
  /** The name to expect in the server's certificate, if not the address's host. */
  serverName?: string | undefined;
}

/** Reads ROLLTAP_TOKEN and ROLLTAP_TLS_*. */
export function accessFromEnv(): Access {
  return {
    token: process.env.ROLLTAP_TOKEN,
    caFile: process.env.ROLLTAP_TLS_CA,
    certFile: process.env.ROLLTAP_TLS_CERT,
    keyFile: process.env.ROLLTAP_TLS_KEY,
    serverName: process.env.ROLLTAP_TLS_SERVER_NAME,
  };
}

/** A transport for Connect's `createClient`, to the router or telemetry service at HOST:PORT. */
export function connect(address: string, access: Access = accessFromEnv()): Transport {
  const { token, tls, caFile, certFile, keyFile, serverName } = access;
  if (!certFile !== !keyFile) {
    throw new TypeError("a TLS certificate and its key must be set together");
  }
  const read = (file?: string) => (file ? readFileSync(file) : undefined);
  return createGrpcTransport({
    baseUrl: `${tls || caFile || certFile || serverName ? "https" : "http"}://${address}`,
    // A secret's file often ends in a line break.
    interceptors: token ? [bearer(token.trim())] : [],
    // The pings notice a service that vanished within 20 seconds.
    pingIntervalMs: 10_000,
    pingTimeoutMs: 9_000,
    nodeOptions: {
      ca: read(caFile),
      cert: read(certFile),
      key: read(keyFile),
      ...(serverName ? { servername: serverName } : {}),
    },
  });
}

function bearer(token: string): Interceptor {
  // The error from Headers would quote the token.
  if (!/^[!-~]+$/.test(token)) {
    throw new TypeError("a token must be printable ASCII, without spaces");
  }
  return (next) => (request) => {
    request.header.set("authorization", `Bearer ${token}`);
    return next(request);
  };
}
