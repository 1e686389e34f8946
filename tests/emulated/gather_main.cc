// Threads gather from one table while it is evicted, closed and at last cut. For ThreadSanitizer.
#include <sys/stat.h>

#include <cstdio>
#include <random>

#include "gather.cc"

constexpr Index kRows = 1 << 16, kWords = 25, kRowBytes = 4 * kWords, kSets = 64, kWays = 8;

int main(int, char** arguments) {
  std::vector<int32_t> words(kRows * kWords);
  std::iota(words.begin(), words.end(), 1);
  const int descriptor = open(arguments[1], O_RDWR | O_CREAT, 0600);
  struct stat status;
  if (write(descriptor, words.data(), kRows * kRowBytes) != kRows * kRowBytes) return 2;
  if (fsync(descriptor) || fstat(descriptor, &status)) return 2;

  const Opened file{descriptor, status.st_size,
                    status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
  const Strip strip{0, 0, kRows, kRowBytes, 0};
  std::vector<Index> tags(kSets * kWays, -1), uses(kSets * kWays);
  std::vector<uint8_t> cached(kSets * kWays * kRowBytes);
  Description described{};
  described.rows = kRows;
  described.layout = {1, 1, 1, &file, &strip, 3, arguments[2][0] == '1'};
  described.cache = {kSets, kWays, kRowBytes, tags.data(), uses.data(), cached.data()};
  Gather* const gather = fnx_table_open(&described);

  std::atomic<Index> right{0}, wrong{0};
  const auto gather_until_it_fails = [&](int seed) {
    std::mt19937 random(seed);
    for (;;) {
      std::vector<Index> ids(random() % 2 ? 16 : 2000);
      for (Index& id : ids) id = random() % kRows;
      std::vector<int32_t> out(ids.size() * kWords);
      Report report;
      const auto run = [&](Stage stage) {
        uint8_t* bytes = reinterpret_cast<uint8_t*>(out.data());
        return fnx_table_records(gather, ids.data(), ids.size(), bytes, &report, stage);
      };
      Status ended = run(seed % 2 ? Stage::kBegin : Stage::kWhole);
      if (ended == Status::kQueued) ended = run(Stage::kFinish);
      if (ended != Status::kDone) return;
      for (size_t i = 0; i < ids.size(); ++i)
        wrong += std::memcmp(&out[i * kWords], &words[ids[i] * kWords], kRowBytes) != 0;
      ++right;
    }
  };
  std::vector<std::thread> threads;
  for (int seed = 0; seed < 4; ++seed) threads.emplace_back(gather_until_it_fails, seed);
  for (Index turn = 1; turn <= 12; ++turn) {
    while (right < 30 * turn) std::this_thread::yield();
    if (turn % 3 == 1) fnx_table_close(gather);
    if (turn % 3 == 2) fnx_table_prewarmed(gather);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  }
  if (ftruncate(descriptor, kRows * kRowBytes / 2)) return 2;
  for (std::thread& thread : threads) thread.join();
  fnx_table_free(gather);
  std::printf("%ld wrong rows\n", long(wrong));
}
