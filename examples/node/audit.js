// Seals a dataset, builds its fingerprint and audits two models, from the protos alone.
//   MEFA_SERVER=127.0.0.1:50051 MEFA_TOKEN=... node audit.js
import { randomUUID } from "node:crypto";
import {
  answerQueries, audits, buildFingerprint, call, downloadRelease, metadata, sealDataset,
} from "./client.js";
import { generateCsv, trainNearestNeighbour } from "./models.js";

async function runAudit(fingerprintId, suspect, predict) {
  const request = { requestId: randomUUID(), fingerprintId, suspect, alpha: 1e-6 };
  const opened = await call(audits, "CreateAudit", request);
  const stream = audits.Authenticate(metadata);
  stream.write({ auditId: opened.audit.id, nextQueries: 100 });
  let result;
  for await (const response of stream) {
    result = response.audit.result;
    if (response.audit.unanswered === 0) {
      stream.end();
      continue;
    }
    stream.write({ predictions: [answerQueries(response.queries, predict)], nextQueries: 100 });
  }
  console.log(`${suspect}: ${result.verdict} after ${result.queries} queries`);
}

const dataset = await sealDataset(generateCsv(2000), "label");
const fingerprintId = await buildFingerprint(dataset.id);
await runAudit(fingerprintId, "guilty", trainNearestNeighbour(await downloadRelease(dataset.id)));
await runAudit(fingerprintId, "innocent", trainNearestNeighbour(generateCsv(2000)));
