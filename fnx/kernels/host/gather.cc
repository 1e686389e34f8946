// One PLE layer's gather: hash, duplicates, row cache, reads, decoding. `gather.py` calls it.
#include <numeric>
#include <utility>

#include "../arithmetic.h"
#include "reader.h"
#include "rows.h"

namespace fnx::table {

// As in `fnx/ple/hashing.py`.
struct Hash {
  Index vocabulary, end_of_text, orders, heads_per_order;  // of the 2-grams, the 3-grams and so on
  const Index *multipliers, *sizes;

  Index heads() const { return orders * heads_per_order; }

  // `token` has its history before it.
  void row_ids(const Index* token, Index* ids) const {
    Index mixed = *token * multipliers[0];
    Index offset = 0;
    bool is_cut_off = false;
    const Index* size = sizes;
    for (Index back = 1; back <= orders; ++back) {
      is_cut_off |= token[-back] == end_of_text;
      mixed ^= (is_cut_off ? end_of_text : token[-back]) * multipliers[back];
      for (Index head = 0; head < heads_per_order; ++head) {
        *ids++ = offset + mixed % *size;
        offset += *size++;
      }
    }
  }
};

// Fine-tuned rows, which stand in for stored ones.
struct Overlay {
  Index count;
  const Index* ids;  // sorted
  const float* values;
};

// A record is one row of a form, with any scales and biases after its codes.
struct RowFormat {
  Form form;
  Index scales_at, biases_at;  // 0 for what it lacks
  Index rounds_to_bfloat16;    // both the product and the sum
  double overall_scale;

  void decode(const uint8_t* record, float* out) const {
    const uint8_t* biases = biases_at ? record + biases_at : nullptr;
    const MatrixRows part = {record, record + scales_at, rounds_to_bfloat16 ? nullptr : biases,
                             nullptr, 1};
    decode_row(form, part, 0, out);
    const Index group = form.group;
    for (Index g = 0; rounds_to_bfloat16 && g * group < form.inputs; ++g) {
      const float bias = float_at(form.type, biases, g);
      for (Index k = g * group; k < (g + 1) * group; ++k)
        out[k] = rounded_to_bfloat16(rounded_to_bfloat16(out[k]) + bias);
    }
    const float scale = float(overall_scale);
    if (scale != 1) std::for_each(out, out + form.inputs, [=](float& value) { value *= scale; });
  }
};

// `description.py` writes it, and keeps what it points to alive.
struct Description {
  Index rows;
  Layout layout;
  CacheArrays cache;
  Hash hash;
  RowFormat codec;
  Overlay overlay;
};

// `gather.py` lists these in the same order.
enum class Status : int { kDone, kOutOfRange, kUnreadable, kQueued, kOutOfMemory };
// A gather that is only begun does not wait for the disk. It queues its reads, to be finished
// later.
enum class Stage : int { kWhole, kBegin, kFinish };

struct Report {
  Index duplicates, hits, reads, pages;
  Failure failure;
};

// By id. A comparison sort would take as long as all the rest of a large gather.
void sort(std::vector<Row>& rows, Index id_limit) {
  constexpr int kBits = 10;
  constexpr Index kMask = (1 << kBits) - 1;
  if (rows.size() < kMask / 4) {
    return std::sort(rows.begin(), rows.end(), [](Row a, Row b) { return a.id < b.id; });
  }
  std::vector<Row> sorted(rows.size());
  for (int shift = 0; id_limit >> shift; shift += kBits) {
    size_t places[kMask + 2] = {};
    for (const Row& row : rows) ++places[(row.id >> shift & kMask) + 1];
    std::partial_sum(std::begin(places), std::end(places), places);
    for (const Row& row : rows) sorted[places[row.id >> shift & kMask]++] = row;
    rows.swap(sorted);
  }
}

bool are_below(const Index* values, Index count, Index limit) {
  return std::all_of(values, values + count, [=](Index x) { return 0 <= x && x < limit; });
}

class Gather {
 public:
  explicit Gather(const Description& described)
      : reader(described.layout),
        cache(described.cache, reader.workers()),
        described_(described),
        record_bytes_(described.cache.record_bytes) {}

  Status records(const Index* ids, Index count, uint8_t* out, Report& report, Stage stage) {
    if (!are_below(ids, count, described_.rows)) return Status::kOutOfRange;
    std::vector<Row> rows = placed(ids, count, out);
    sort(rows, described_.rows);
    const auto repeats = take_out_repeats(rows);
    const Index distinct = rows.size();
    cache.find(rows);
    Reader::Plan plan = reader.plan(rows, stage == Stage::kFinish);
    if (stage == Stage::kBegin && reader.queue_if_cold(plan)) return Status::kQueued;
    const Index reads = rows.size();
    report = {count - distinct, distinct - reads, reads, plan.pages, reader.read(rows, plan)};
    if (report.failure) return Status::kUnreadable;
    cache.add(rows);
    for (const auto& [to, from] : repeats) std::memcpy(to, from, record_bytes_);
    return Status::kDone;
  }

  Status values(const Index* ids, Index count, float* out, Report& report, Stage stage) {
    const std::unique_ptr<uint8_t[]> bytes(new uint8_t[count * record_bytes_]);
    const Status status = records(ids, count, bytes.get(), report, stage);
    const Overlay& overlay = described_.overlay;
    const Index width = described_.codec.form.inputs;
    for (Index i = 0; i < count && status == Status::kDone; ++i, out += width) {
      const Index place =
          std::lower_bound(overlay.ids, overlay.ids + overlay.count, ids[i]) - overlay.ids;
      if (place < overlay.count && overlay.ids[place] == ids[i]) {
        std::copy_n(overlay.values + place * width, width, out);
      } else {
        described_.codec.decode(bytes.get() + i * record_bytes_, out);
      }
    }
    return status;
  }

  Status of_tokens(const Index* tokens, Index count, float* out, Report& report, Stage stage) {
    const Hash& hash = described_.hash;
    if (!are_below(tokens, count, hash.vocabulary)) return Status::kOutOfRange;
    std::vector<Index> ids((count - hash.orders) * hash.heads());
    for (Index at = hash.orders; at < count; ++at)
      hash.row_ids(tokens + at, &ids[(at - hash.orders) * hash.heads()]);
    return values(ids.data(), ids.size(), out, report, stage);
  }

  // Puts these records in the cache, in their order.
  Status seed(const Index* ids, Index count, uint8_t* records, Report&, Stage) {
    cache.add(placed(ids, count, records));
    return Status::kDone;
  }

  Reader reader;
  RowCache cache;

 private:
  std::vector<Row> placed(const Index* ids, Index count, uint8_t* records) const {
    std::vector<Row> rows(count);
    for (Index i = 0; i < count; ++i) rows[i] = {ids[i], records + i * record_bytes_};
    return rows;
  }

  // Returns each repeat's record, with that of the row that stays.
  static std::vector<std::pair<uint8_t*, const uint8_t*>> take_out_repeats(std::vector<Row>& rows) {
    std::vector<std::pair<uint8_t*, const uint8_t*>> repeats;
    size_t kept = 0;
    for (const Row row : rows) {
      if (kept && rows[kept - 1].id == row.id) {
        repeats.emplace_back(row.record, rows[kept - 1].record);
      } else {
        rows[kept++] = row;
      }
    }
    rows.resize(kept);
    return repeats;
  }

  const Description described_;
  const Index record_bytes_;
};

}  // namespace fnx::table

using namespace fnx;
using namespace fnx::table;

#pragma GCC visibility push(default)

extern "C" Gather* fnx_table_open(const Description* described) try {
  return new Gather(*described);
} catch (const std::bad_alloc&) {
  return nullptr;
}

#define FNX_ENTRY(method, Out)                                                                 \
  extern "C" Status fnx_table_##method(Gather* gather, const Index* in, Index count, Out* out, \
                                       Report* report, Stage stage) try {                      \
    return gather->method(in, count, out, *report, stage);                                     \
  } catch (const std::bad_alloc&) {                                                            \
    return Status::kOutOfMemory;                                                               \
  }

FNX_ENTRY(records, uint8_t)
FNX_ENTRY(values, float)
FNX_ENTRY(of_tokens, float)
FNX_ENTRY(seed, uint8_t)

extern "C" void fnx_table_prewarmed(Gather* gather) { gather->reader.prewarmed(); }

extern "C" void fnx_table_close(Gather* gather) { gather->reader.close(); }

extern "C" void fnx_table_free(Gather* gather) { delete gather; }

extern "C" void fnx_table_renew_after_fork(Gather* gather) {
  gather->reader.renew_after_fork();
  gather->cache.renew_after_fork();
}

#pragma GCC visibility pop
