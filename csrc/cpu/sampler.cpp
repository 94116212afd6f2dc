#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/check.h"
#include "cpu/noise.h"
#include "cpu/truncation.h"

namespace rollout {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();
constexpr int32_t kPenalised = -1;  // in place of a count, as a token may be listed again

// softmax(logits * scale), held as the two numbers that normalise it.
struct Softmax {
  Span<const float> logits;
  float peak, scale;
  double total;

  float z(float logit) const { return (logit - peak) * scale; }
  float logprob(int token) const { return z(logits[token]) - std::log(total); }
  bool is_valid() const { return total >= 1; }  // false for NaN; the peak alone adds 1
};

struct Choice {
  int token;
  float logprob;
};

bool is_penalised(const Draw& draw) {
  return draw.repetition_penalty != 1 || draw.presence_penalty != 0 || draw.frequency_penalty != 0;
}

// How many tokens of `seen.rest` come before the draw.
int64_t uncounted(const Draw& draw, const SeenTokens& seen) {
  return int64_t(draw.prompt_length) + draw.position - seen.counted;
}

class RowSampler {
 public:
  static size_t scratch_bytes(int64_t vocabulary) {
    return vocabulary * (sizeof(Candidate) + sizeof(float) + sizeof(int32_t));
  }

  RowSampler(const KernelTable& kernels, const SampleBatch& batch, int64_t row, char* scratch)
      : kernels_(kernels),
        batch_(batch),
        row_(row),
        draw_(batch.draws[row]),
        size_(batch.logits.columns),
        candidates_(reinterpret_cast<Candidate*>(scratch)),
        edited_(reinterpret_cast<float*>(candidates_ + size_)),
        counts_(reinterpret_cast<int32_t*>(edited_ + size_)) {}

  void run() const {
    batch_.tokens[row_] = -1;
    const float* logits = batch_.logits.row(row_);
    const Softmax raw = softmax(logits, kernels_.peak(logits, size_), 1);
    if (!raw.is_valid()) return;

    const bool greedy = draw_.inverse_temperature == 0;
    const float scale = greedy ? 1 : draw_.inverse_temperature;
    const Softmax tempered = scale == 1 ? raw : softmax(logits, raw.peak, scale);
    Softmax processed = tempered;
    if (is_penalised(draw_) || draw_.bias || draw_.bitmask || batch_.always_banned.size) {
      edit(logits);
      processed = softmax(edited_, kernels_.peak(edited_, size_), scale);
      if (!processed.is_valid()) return;
    }

    report(greedy ? choose_greedily(processed) : choose(processed), raw, tempered);
  }

 private:
  void report(Choice choice, const Softmax& raw, const Softmax& tempered) const {
    batch_.tokens[row_] = choice.token;
    float* logprobs = batch_.logprobs.row(row_);
    logprobs[0] = choice.logprob;
    logprobs[1] = raw.logprob(choice.token);
    logprobs[2] = tempered.logprob(choice.token);
    if (draw_.top_logprobs) report_top(raw);
    if (draw_.entropy) batch_.entropies[row_] = entropy(tempered);
  }

  // Neither term is negative, so nothing cancels.
  float entropy(const Softmax& p) const {
    return std::log(p.total) - kernels_.sum_z_exp(p.logits.data, size_, p.peak, p.scale) / p.total;
  }

  Softmax softmax(const float* logits, float peak, float scale) const {
    return {{logits, size_}, peak, scale, kernels_.sum_exp(logits, size_, peak, scale)};
  }

  // The bias, then the penalties, then the masks, on a copy.
  void edit(const float* logits) const {
    std::copy_n(logits, size_, edited_);
    if (draw_.bias) add_bias(batch_.biases[draw_.bias - 1]);
    if (is_penalised(draw_)) penalise();
    if (draw_.bitmask) apply_bitmask(batch_.bitmasks.row(draw_.bitmask - 1));
    for (int32_t token : batch_.always_banned) edited_[token] = kMasked;
  }

  void add_bias(const LogitBias& bias) const {
    for (int64_t i = 0; i < bias.tokens.size; ++i) edited_[bias.tokens[i]] += bias.values[i];
  }

  // Most words allow nearly all of their tokens, or none.
  void apply_bitmask(const uint32_t* words) const {
    for (int64_t first = 0; first < size_; first += 32) {
      const int count = std::min<int64_t>(32, size_ - first);
      uint32_t banned = ~words[first / 32] & ~0u >> (32 - count);
      if (banned == ~0u) {
        std::fill_n(edited_ + first, 32, kMasked);
      } else {
        for (; banned; banned &= banned - 1) edited_[first + __builtin_ctz(banned)] = kMasked;
      }
    }
  }

  void penalise() const {
    const SeenTokens& seen = batch_.seen_tokens[row_];
    const Span<int32_t> rest{seen.rest.data, uncounted(draw_, seen)};
    for (int32_t token : rest) counts_[token] = 0;
    for (int64_t i = 0; i < seen.tokens.size; ++i) counts_[seen.tokens[i]] = seen.counts[i];
    const int64_t rest_of_prompt = std::max(draw_.prompt_length - seen.counted, 0);
    for (int64_t i = rest_of_prompt; i < rest.size; ++i) ++counts_[rest[i]];
    for (const Span<int32_t>& tokens : {seen.tokens, rest}) {
      for (int32_t token : tokens) {
        if (counts_[token] != kPenalised)
          edited_[token] = penalised(edited_[token], counts_[token]);
        counts_[token] = kPenalised;
      }
    }
  }

  float penalised(float logit, int32_t count) const {
    logit = logit > 0 ? logit / draw_.repetition_penalty : logit * draw_.repetition_penalty;
    return count ? logit - (draw_.frequency_penalty * count + draw_.presence_penalty) : logit;
  }

  void add_to_mask(int token) const {
    if (draw_.sampling_mask) batch_.mask_bits.row(row_)[token / 32] |= 1u << token % 32;
  }

  void add_unbanned_to_mask(Span<const float> logits) const {
    for (int64_t first = 0; first < size_; first += 32) {
      uint32_t word = 0;
      for (int i = 0; i < std::min<int64_t>(32, size_ - first); ++i) {
        word |= uint32_t(logits[first + i] > kMasked) << i;
      }
      batch_.mask_bits.row(row_)[first / 32] = word;
    }
  }

  bool accepts_reuse(float logprob) const {
    return draw_.try_reuse && logprob >= draw_.accept_threshold;
  }

  Choice choose_greedily(const Softmax& p) const {
    const int best = std::find(p.logits.begin(), p.logits.end(), p.peak) - p.logits.data;
    add_to_mask(best);
    if (best != draw_.reuse_token && accepts_reuse(kMasked)) return {draw_.reuse_token, kMasked};
    return {best, 0};
  }

  Choice choose(const Softmax& p) const {
    if (has_top_k() || draw_.top_p < 1 || draw_.min_p > 0) return choose_truncated(p);
    if (draw_.sampling_mask) add_unbanned_to_mask(p.logits);
    const int token = accepts_reuse(p.logprob(draw_.reuse_token))
                          ? draw_.reuse_token
                          : kernels_.noisy_argmax(p.logits.data, size_, p.peak, p.scale, draw_.key,
                                                  draw_.position);
    return {token, p.logprob(token)};
  }

  Choice choose_truncated(const Softmax& p) const {
    Softmax kept{p.logits, p.peak, p.scale, 0};
    double best = kMasked;
    int winner = 0;
    bool keeps_reused = false;
    for (const Candidate& c : truncate(p)) {
      if (c.mass < draw_.min_p) continue;  // the peak's mass is 1
      kept.total += c.mass;
      add_to_mask(c.token);
      keeps_reused |= c.token == draw_.reuse_token;
      const double score = p.z(c.logit) + token_noise(draw_.key, draw_.position, c.token);
      if (score > best || (score == best && c.token < winner)) best = score, winner = c.token;
    }
    const Choice reused{draw_.reuse_token,
                        keeps_reused ? kept.logprob(draw_.reuse_token) : kMasked};
    return accepts_reuse(reused.logprob) ? reused : Choice{winner, kept.logprob(winner)};
  }

  bool has_top_k() const { return draw_.top_k > 0 && draw_.top_k < size_; }

  // The tokens that top-k and top-p keep, with their masses.
  Span<Candidate> truncate(const Softmax& p) const {
    Span<Candidate> kept = has_top_k() ? select_best(p.logits, draw_.top_k, kMasked, candidates_)
                                       : select_best(p.logits, size_, floor_of(p), candidates_);
    double total = 0;
    for (Candidate& c : kept) total += c.mass = std::exp(p.z(c.logit));
    if (draw_.top_p >= 1) return kept;
    return select_nucleus(kept, draw_.top_p * (has_top_k() ? total : p.total));
  }

  // A logit that no kept token reaches down to. Tokens with under (1 - top_p) / size of the mass
  // each cannot, even together, be needed to reach top_p.
  float floor_of(const Softmax& p) const {
    const double least_mass = std::max(draw_.min_p, (1 - draw_.top_p) * p.total / size_);
    return std::nextafter(float(p.peak + (std::log(least_mass) - 1e-3) / p.scale), kMasked);
  }

  void report_top(const Softmax& raw) const {
    const Span<Candidate> top = select_best(raw.logits, draw_.top_logprobs, kMasked, candidates_);
    std::sort(top.begin(), top.end(), ranks_before);
    for (int64_t i = 0; i < top.size; ++i) {
      batch_.top_tokens.row(row_)[i] = top[i].token;
      batch_.top_logprobs.row(row_)[i] = raw.logprob(top[i].token);
    }
  }

  const KernelTable& kernels_;
  const SampleBatch& batch_;
  const int64_t row_;
  const Draw& draw_;
  const int64_t size_;
  Candidate* const candidates_;
  float* const edited_;
  int32_t* const counts_;
};

void check(const SampleBatch& batch) {
  const int64_t rows = batch.logits.rows, size = batch.logits.columns;
  const auto check_tokens = [&](Span<int32_t> tokens) {
    for (int32_t token : tokens) {
      require(token >= 0 && token < size, "a token lies outside the vocabulary");
    }
  };
  require(size > 0 && batch.draws.size == rows && batch.tokens.size == rows &&
              batch.logprobs.rows == rows && batch.logprobs.columns == 3 &&
              batch.top_tokens.rows == rows && batch.top_logprobs.rows == rows &&
              batch.top_tokens.columns == batch.top_logprobs.columns,
          "the sampler's arrays differ in shape");
  check_tokens(batch.always_banned);
  for (const LogitBias& bias : batch.biases) {
    require(bias.tokens.size == bias.values.size, "a bias has more tokens than values, or fewer");
    check_tokens(bias.tokens);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Draw& draw = batch.draws[row];
    require(draw.inverse_temperature >= 0 && std::isfinite(draw.inverse_temperature) &&
                draw.top_p > 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
            "a sampling parameter is out of range");
    require(draw.top_logprobs >= 0 && draw.top_logprobs <= batch.top_tokens.columns,
            "top_logprobs exceeds its array");
    require(draw.bitmask >= 0 && draw.bitmask <= batch.bitmasks.rows &&
                (!draw.bitmask || batch.bitmasks.columns * 32 >= size),
            "a draw runs past the bitmasks");
    require(draw.bias >= 0 && draw.bias <= int64_t(batch.biases.size()),
            "a draw runs past the biases");
    require(!draw.entropy || batch.entropies.size == rows, "an entropy runs past its array");
    require(draw.reuse_token >= 0 && draw.reuse_token < size,
            "a token to reuse lies outside the vocabulary");
    require(!draw.sampling_mask ||
                (batch.mask_bits.rows == rows && batch.mask_bits.columns * 32 >= size),
            "a sampling mask runs past its array");
    if (!is_penalised(draw)) continue;
    require(int64_t(batch.seen_tokens.size()) == rows, "a penalised draw lacks its seen tokens");
    const SeenTokens& seen = batch.seen_tokens[row];
    const int64_t rest = uncounted(draw, seen);
    require(draw.prompt_length >= 0 && draw.position >= 0 && seen.counted >= 0 && rest >= 0 &&
                rest <= seen.rest.size && seen.tokens.size == seen.counts.size,
            "a draw runs past its seen tokens");
    check_tokens(seen.tokens);
    check_tokens({seen.rest.data, rest});
  }
}

}  // namespace

void sample(Device& device, const SampleBatch& batch) {
  check(batch);
  device.team().run(RowSampler::scratch_bytes(batch.logits.columns), [&](Team& team) {
    team.for_each_with_scratch(batch.logits.rows, [&](int64_t row, char* scratch) {
      RowSampler(device.kernels(), batch, row, scratch).run();
    });
  });
}

}  // namespace rollout
