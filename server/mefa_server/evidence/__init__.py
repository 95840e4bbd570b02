"""Evidence bundles, from which a third party can verify an audit."""
