// Deploys an app, waits for it, and reads the reason of an error. See docs/api.md.
//
//   export CHANGEOVER_TOKEN=$(changeover token) PROTOSET=$(changeover protoset)
//   node deploy.js 127.0.0.1:7403 NAME COMMAND
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import grpc from "@grpc/grpc-js";
import { loadFileDescriptorSetFromBuffer } from "@grpc/proto-loader";

const [address, name, command] = process.argv.slice(2);

const protos = loadFileDescriptorSetFromBuffer(readFileSync(process.env.PROTOSET), {
  longs: String,
  enums: String,
});
const { v1 } = grpc.loadPackageDefinition(protos).changeover;
const plaintext = grpc.credentials.createInsecure(); // Beyond loopback, use createSsl.
const bounce = new v1.BounceService(address, plaintext);
const rollouts = new v1.RolloutService(address, plaintext);

const headers = new grpc.Metadata();
headers.set("authorization", `Bearer ${process.env.CHANGEOVER_TOKEN}`);

function call(service, method, request, seconds = 30) {
  const options = { deadline: Date.now() + seconds * 1000 };
  return new Promise((resolve, reject) =>
    service[method](request, headers, options, (error, reply) => (error ? reject(error) : resolve(reply))),
  );
}

// An error from gRPC itself has no ErrorInfo, and goes by its code's name.
function reasonOf(error) {
  const [trailer] = error.metadata.get("grpc-status-details-bin");
  const { details = [] } = trailer ? protos["google.rpc.Status"].deserialize(trailer) : {};
  const info = details.find((detail) => detail.type_url.endsWith("/google.rpc.ErrorInfo"));
  return info ? protos["google.rpc.ErrorInfo"].deserialize(info.value).reason : grpc.status[error.code];
}

try {
  const spec = { name, task: { command } };
  const { app } = await call(bounce, "ApplyApp", { spec, request_id: randomUUID() });
  // Wait for this very change: an app that has been rolled back is steady too.
  const { outcome, message } = await call(rollouts, "WaitForApp", { name, change: app.last_change }, 600);
  console.log(message ? `${outcome}: ${message}` : outcome);
  process.exitCode = outcome === "OUTCOME_SUCCEEDED" ? 0 : 1;
} catch (error) {
  if (!error.metadata) throw error;
  console.error(`${reasonOf(error)}: ${error.details}`);
  process.exitCode = 1;
}
