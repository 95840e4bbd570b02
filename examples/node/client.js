// Connects to MEFA_SERVER with MEFA_TOKEN, and wraps the calls that both examples make.
import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync(
  ["authentication", "fingerprints", "jobs", "monitors"].map((name) => `mefa/v1/${name}.proto`),
  {
    includeDirs: [join(import.meta.dirname, "../../protos")],
    defaults: true,
    enums: String,
    longs: Number,
  },
);
const api = grpc.loadPackageDefinition(definition).mefa.v1;
const address = process.env.MEFA_SERVER ?? "127.0.0.1:50051";
const connect = (Service) => new Service(address, grpc.credentials.createInsecure());
const fingerprints = connect(api.FingerprintService);
export const audits = connect(api.AuthenticationService);
export const monitors = connect(api.MonitorService);
const jobs = connect(api.JobService);

export const metadata = new grpc.Metadata();
metadata.set("authorization", `Bearer ${process.env.MEFA_TOKEN}`);
export const call = (stub, method, request) => promisify(stub[method]).call(stub, request, metadata);

export function sealDataset(file, labelName) {
  return new Promise((resolve, reject) => {
    const upload = fingerprints.SealDataset(metadata, (error, response) =>
      error ? reject(error) : resolve(response.dataset),
    );
    const source = { format: "FILE_FORMAT_DELIMITED", labelName };
    // Each run makes up new rows. Real data that may have been corrected needs a `key` instead.
    const header = { requestId: randomUUID(), source, size: file.length, newRecords: true };
    upload.write({ header });
    for (let start = 0; start < file.length; start += 2 ** 20) {
      upload.write({ chunk: file.subarray(start, start + 2 ** 20) });
    }
    upload.end();
  });
}

export async function downloadRelease(datasetId) {
  const request = { datasetId, format: "FILE_FORMAT_DELIMITED" };
  const parts = await fingerprints.DownloadRelease(request, metadata).toArray();
  return Buffer.concat(parts.map((part) => part.chunk));
}

export async function buildFingerprint(datasetId) {
  let { job } = await call(fingerprints, "GenerateFingerprint", { requestId: randomUUID(), datasetId });
  for await ({ job } of jobs.WatchJob({ id: job.id }, metadata)) {
    console.error(`${job.stage} ${job.done}/${job.total}`);
  }
  if (job.state !== "JOB_STATE_SUCCEEDED") throw new Error(job.failure?.message ?? job.state);
  return job.resourceId;
}

// Returns the `Predictions` message with the label that `predict` gives for each query.
export function answerQueries({ ids, columns }, predict) {
  const classes = ids.map((_, row) => predict(columns.map((column) => column.numbers[row])));
  return { queryIds: ids, labels: { classes } };
}
