Output rO;  // (kM, kD), zero
Softmax<Output::kRows> softmax(problem.scale);
tiles.load(gQ, sQ, band.queries - m * kM);

for (int n = range.begin; n < range.end; ++n) {
  tiles.load(gK(_, _, n), sK[0], band.keys - n * kN);
  tiles.load(gV(_, _, n), sV[0], band.keys - n * kN);
  await_loads();

  Scores rS;  // (kM, kN), zero
  multiply(sQ, sK[0], rS);

  auto at = positions_of(rS.coordinates(), batch, head, m * kM, n * kN);
  if (is_partial(band, m * kM, kM, n * kN, kN)) apply_mask(rS.rows(), band, at);

  softmax.observe(rS.rows());
  softmax.rescale(rO.rows());
  softmax.exponentiate(rS.rows());
  multiply(as_operand(rS), transposed(sV[0]), rO);
  __syncthreads();  // Everyone has finished with K and V.
}
