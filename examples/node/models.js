// Made-up records, and a nearest-neighbour model to stand in for the suspect.
export function generateCsv(count) {
  const rows = Array.from({ length: count }, () => {
    const features = Array.from({ length: 4 }, () => Math.random() - 0.5);
    const label = Math.random() < 1 / (1 + Math.exp(-10 * features[0])) ? "yes" : "no";
    return [...features.map((value) => value.toFixed(6)), label].join(",");
  });
  return Buffer.from(["a,b,c,d,label", ...rows].join("\n"));
}

export function trainNearestNeighbour(csv) {
  const rows = csv.toString().replaceAll('"', "").trim().split("\n").slice(1).map((line) => line.split(","));
  return (query) => {
    const distances = rows.map((row) => Math.hypot(...query.map((value, n) => value - row[n])));
    return rows[distances.indexOf(Math.min(...distances))].at(-1);
  };
}
