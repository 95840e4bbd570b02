// Monitors a model that is retrained on the release after three rounds. The server keeps the
// schedule, detects the change and divides alpha; this client only relays queries and answers.
//   MEFA_SERVER=127.0.0.1:50051 MEFA_TOKEN=... node monitor.js
import { randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import {
  answerQueries, buildFingerprint, call, downloadRelease, metadata, monitors, sealDataset,
} from "./client.js";
import { generateCsv, trainNearestNeighbour } from "./models.js";

const runnerKey = randomUUID();

// Runs the monitor's next round if it is due, and returns the `RoundEnd` message.
async function runRound(monitorId, predict) {
  const stream = monitors.RunRound(metadata);
  stream.write({ start: { monitorId, runnerKey, suspectKey: "vendor" } });
  for await (const { queries, end } of stream) {
    if (end) return end;
    try {
      stream.write({ predictions: [answerQueries(queries, predict)] });
    } catch (error) {
      stream.write({ failure: `The suspect failed (${error.name}).` });
    }
  }
}

async function deliverAlerts(monitorId) {
  for (const alert of (await call(monitors, "ListAlerts", { monitorId })).alerts) {
    console.log(`alert ${alert.number}: ${alert.kind} ${alert.round?.verdict ?? alert.failure}`);
    await call(monitors, "AcknowledgeAlert", { monitorId, number: alert.number });
  }
}

const dataset = await sealDataset(generateCsv(2000), "label");
const fingerprintId = await buildFingerprint(dataset.id);
const innocent = trainNearestNeighbour(generateCsv(2000));
const guilty = trainNearestNeighbour(await downloadRelease(dataset.id));

// A real runner uses a constant name, so that a restart continues the same monitor.
const name = `vendor of ${dataset.id}`;
const settings = { alpha: 1e-4, intervalSeconds: 0.2 };
const { monitor } = await call(monitors, "ApplyMonitor", { name, fingerprintId, settings });

for (let roundCount = 0; roundCount < 4; ) {
  const end = await runRound(monitor.id, roundCount < 3 ? innocent : guilty);
  if (end.outcome === "ROUND_OUTCOME_SUCCEEDED") {
    const { number, verdict, audited } = end.monitor.latestRound;
    console.log(`round ${number}: ${verdict}, ${audited ? "audited" : "unchanged"}`);
    roundCount = number;
  }
  await deliverAlerts(monitor.id);
  await setTimeout(1000 * end.waitSeconds);
}
