// Finds races, missing waits and uninitialised reads from the order of accesses, not their results.
//
// A cell keeps its last plain write and three later accesses. An access that happens before a newer
// one gives way to it; among unordered ones, those of the most distant threads stay. So a finding
// is always real, and with block-wide and warp-wide barriers none is lost.
#include "machine.hpp"

namespace {

constexpr size_t kEarlyReads = 1 << 13;

u32 cluster_at(const Machine& m, u32 time) {
  size_t low = 0, high = m.stints.size;
  while (high - low > 1) {
    size_t middle = (low + high) / 2;
    (m.stints[middle].start <= time ? low : high) = middle;
  }
  return m.stints[low].cluster;
}

// Whether the accessor's own lanes made, or waited for, the earlier access.
__attribute__((noinline)) bool is_own(const Machine& m, Stamp earlier, const Accessor& who) {
  const Warp& w = *m.warp;
  const ClockLayout& at = m.layout;
  auto is_mine = [&](u32 lane) { return who.whole_warp ? lane < 32 : lane == who.lane; };
  u32 agent = earlier.agent;
  if (agent < at.warps) return is_mine(agent - w.thread);
  if (agent < at.copies) return agent - at.warps == w.thread / 32;
  if (agent < at.bulk) {
    u32 lane = agent - at.copies - w.thread;
    return is_mine(lane) && earlier.time <= w.copies[lane].done;
  }
  if (agent < at.wgmma) {
    u32 lane = agent - at.bulk - w.thread;
    return is_mine(lane) && earlier.time <= w.bulk[lane].done;
  }
  return agent < at.tma && agent - at.wgmma == w.thread / 128 && earlier.time <= w.wgmma.done;
}

template <bool kGlobal>
inline bool happens_before(const Machine& m, Stamp earlier, const Accessor& who) {
  if (kGlobal && earlier.time < m.stint_start) {
    if (!earlier.time) return true;
    u32 cluster = cluster_at(m, earlier.time);
    if (cluster != m.current->index) {
      return cluster < m.released.size && m.released[cluster] > earlier.time &&
             who.clock[m.layout.acquired] > earlier.time;
    }
  }
  return earlier.time <= who.clock[earlier.agent] || is_own(m, earlier, who);
}

// The kind of an agent, and the index in its cluster of its (first) thread.
Agent identify(const Machine& m, u32 agent, u32& thread) {
  const ClockLayout& at = m.layout;
  if (agent < at.warps) return thread = agent, Agent::Thread;
  if (agent < at.copies) return thread = (agent - at.warps) * 32, Agent::Warp;
  if (agent < at.bulk) return thread = agent - at.copies, Agent::Copy;
  if (agent < at.wgmma) return thread = agent - at.bulk, Agent::Bulk;
  if (agent < at.tma) return thread = (agent - at.wgmma) * 128, Agent::Wgmma;
  return thread = (agent - at.tma) / kMBarriersPerBlock * m.warps_per_block * 32, Agent::Tma;
}

[[noreturn]] __attribute__((noinline, cold)) void report(Machine& m, const char* what, bool global,
                                                         u64 address, Stamp earlier,
                                                         const Accessor& who) {
  u32 thread, own_thread, threads = m.warps_per_block * 32;
  Agent agent = identify(m, earlier.agent, thread);
  u32 cluster = cluster_at(m, earlier.time), mbarrier = 0;
  bool waited = true;
  if (cluster == m.current->index) {
    const Warp& owner = m.current->warps[thread / 32];
    if (agent == Agent::Copy) waited = earlier.time <= owner.copies[thread % 32].done;
    if (agent == Agent::Bulk) waited = earlier.time <= owner.bulk[thread % 32].done;
    if (agent == Agent::Wgmma) waited = earlier.time <= owner.wgmma.done;
    if (agent == Agent::Tma) {
      waited = false;
      mbarrier =
          owner.block->mbarriers[(earlier.agent - m.layout.tma) % kMBarriersPerBlock].address;
    }
  }
  fail(m, what, who.lane,
       {{"space", global ? Space::Global : Space::Shared},
        {"address", address},
        {"use", who.stamp.use()},
        {"agent", identify(m, who.stamp.agent, own_thread)},
        {"other_use", earlier.use()},
        {"other_agent", agent},
        {"other_cluster", cluster},
        {"other_rank", thread / threads},
        {"other_thread", thread % threads},
        {"other_line", earlier.line()},
        {"waited", waited},
        {"mbarrier", mbarrier}});
}

__attribute__((noinline, cold)) void suspect(Machine& m, u64 address, const Accessor& who) {
  if (m.suspicion.size || who.unused >> (address & 15) & 1 || m.shared[m.last_shared].constant)
    return;
  u32 thread;
  describe(m, m.suspicion, "uninitialised", who.lane,
           {{"space", Space::Shared},
            {"address", address},
            {"agent", identify(m, who.stamp.agent, thread)}});
}

inline bool is_farther(Stamp a, Stamp b, Stamp from) {
  return (a.agent ^ from.agent) > (b.agent ^ from.agent);
}

inline void remember(Cell& cell, Stamp stamp, const u32* clock, u32 foreign_before) {
  for (Stamp& old : cell.since) {
    bool superseded = (old.agent == stamp.agent || old.time <= clock[old.agent]) &&
                      old.use() == stamp.use() && old.time >= foreign_before;
    if (superseded || !old.time) {
      old = stamp;
      return;
    }
  }
  Stamp* kept = cell.since;
  if (kept[0].time <= clock[kept[0].agent] && kept[0].time >= foreign_before) {
    kept[0] = kept[2];
  } else if (is_farther(kept[2], kept[1], kept[0]) || kept[1].time <= clock[kept[1].agent]) {
    kept[1] = kept[2];
  }
  kept[2] = stamp;
}

template <bool kGlobal>
inline void check_write(Machine& m, Cell& cell, u64 address, const Accessor& who) {
  Stamp twin = {};
  if (!happens_before<kGlobal>(m, cell.write, who)) {
    if (!who.same_value) report(m, "race", kGlobal, address, cell.write, who);
    twin = cell.write;
    twin.tag = Stamp::make_tag(twin.line(), Use::Twin);
  }
  for (Stamp old : cell.since) {
    if (happens_before<kGlobal>(m, old, who)) continue;
    if (!who.same_value || old.use() != Use::Twin) report(m, "race", kGlobal, address, old, who);
    if (!twin.time) twin = old;
  }
  cell = {who.stamp, {twin}};
}

template <bool kGlobal>
inline void check_use(Machine& m, Cell& cell, u64 address, const Accessor& who) {
  Use use = who.stamp.use();
  Stamp write = cell.write;
  if (!happens_before<kGlobal>(m, write, who)) report(m, "race", kGlobal, address, write, who);
  if (!kGlobal && !write.tag) {
    if (use == Use::StrongWrite && m.in->op == Op::Store) {
      cell.write.tag = who.stamp.tag;
    } else {
      suspect(m, address, who);
    }
  }
  if (!kGlobal && who.async_proxy && write.agent < m.layout.copies &&
      write.time > who.clock[m.layout.fenced + write.agent]) {
    report(m, "missing fence", false, address, write, who);
  }
  // A plain read may overlap a compare-and-swap: that is how a CAS loop takes its first guess.
  if (use == Use::Read || use == Use::StrongWrite) {
    Use rival = use == Use::Read ? Use::StrongWrite : Use::Read;
    for (Stamp old : cell.since) {
      if (old.use() == rival && !happens_before<kGlobal>(m, old, who)) {
        report(m, "race", kGlobal, address, old, who);
      }
    }
  }
  remember(cell, who.stamp, who.clock, kGlobal ? m.stint_start : 0);
}

__attribute__((noinline)) void refine(Page& page, u32 chunk, u32 level) {
  u32 old = page.level[chunk];
  Cell* cells = page.chunk_cells(chunk, level);
  for (u32 i = 0; i < 16u >> level; ++i) {
    cells[i] = old == Page::kUntouched ? Cell{} : page.chunk_cells(chunk, old)[i >> (old - level)];
  }
  page.level[chunk] = level;
}

// Calls visit(cell, offset) on the cells of a range. If `overwrites`, the visit leaves them alike.
template <class Visit>
inline void for_cells(Shadow& shadow, u64 offset, u32 bytes, bool overwrites, Visit visit) {
  for (u64 end = offset + bytes; offset < end;) {
    u32 piece = min<u64>(end - offset, 16 - offset % 16);
    u32 finest = __builtin_ctz(u32(offset) | piece | 16), within = offset % Page::kBytes;
    Page& page = shadow.page_at(offset);
    if (page.level[within / 16] > finest) refine(page, within / 16, finest);
    u32 level = page.level[within / 16];
    Cell* cells = page.cells[level].data + (within >> level);
    for (u32 i = 0; i < piece >> level; ++i) visit(cells[i], offset + (i << level));
    if (overwrites && piece == 16 && level < 4) {
      *page.chunk_cells(within / 16, 4) = cells[0];
      page.level[within / 16] = 4;
    }
    offset += piece;
  }
}

template <bool kGlobal>
inline void watch(Machine& m, Shadow& shadow, u64 base, u64 offset, u32 bytes,
                  const Accessor& who) {
  bool writes = who.stamp.use() == Use::Write;
  for_cells(shadow, offset, bytes, writes, [&](Cell& cell, u64 at) {
    if (writes) {
      check_write<kGlobal>(m, cell, base + at, who);
    } else {
      check_use<kGlobal>(m, cell, base + at, who);
    }
  });
}

__attribute__((noinline)) void start_watching(Machine& m, Shadow& shadow, const Region& region) {
  shadow.cover(region.bytes);
  Times nothing;
  clear_times(m, nothing);
  for (const Shadow::EarlyRead& read : shadow.early_reads) {
    for_cells(shadow, read.offset, read.bytes, false,
              [&](Cell& cell, u64) { remember(cell, read.stamp, nothing.data, 0); });
  }
}

}  // namespace

inline Accessor accessor_for(Machine& m, u32 lane, Use use) {
  const Warp& w = *m.warp;
  Stamp stamp = {w.time, u16(w.thread + lane), Stamp::make_tag(m.in->line, use)};
  return {stamp, w.clock[lane]->times.data, lane};
}

void watch_shared(Machine& m, Block& block, u32 offset, u32 bytes, const Accessor& who) {
  watch<false>(m, block.shadow, 0, offset, bytes, who);
}

// A shortcut for most of a kernel's shared traffic: plain reads of cells that were written before a
// barrier and have only been read since. Returns the lanes that need the full treatment.
u32 watch_plain_reads(Machine& m, const Request& r, u32 lanes) {
  const Warp& w = *m.warp;
  Page* const* pages = w.block->shadow.pages.data;
  const u32 width = r.width, per_lane = r.agent == Agent::Thread;
  const u32 first_agent = per_lane ? w.thread : m.layout.warps + w.thread / 32;
  const u64 common = bits_as<u64>(Stamp{w.time, 0, Stamp::make_tag(m.in->line, Use::Read)});
  u32 left = 0;
  for (u32 lane : Lanes{lanes}) {
    u32 offset = r.address[lane], within = offset % Page::kBytes;
    const Page* page = pages[offset / Page::kBytes];
    u32 level = page ? page->level[within / 16] : Page::kUntouched;
    if (level > u32(__builtin_ctz(width))) {
      left |= 1u << lane;
      continue;
    }
    const u32* clock = w.clock[lane]->times.data;
    Stamp stamp = bits_as<Stamp>(common | u64(first_agent + lane * per_lane) << 32);
    Cell* cell = page->cells[level].data + (within >> level);
    for (Cell* end = cell + (width >> level); cell < end; ++cell) {
      Stamp* kept = cell->since;
      if (cell->write.time - 1 >= clock[cell->write.agent] ||
          (kept[0].tag | kept[1].tag | kept[2].tag) & 7) {
        left |= 1u << lane;
        break;
      }
      auto gives_way = [&](Stamp old) {
        return old.time <= clock[old.agent] || old.agent == stamp.agent;
      };
      u32 place = gives_way(kept[0]) ? 0 : gives_way(kept[1]) ? 1 : 2;
      if (place == 2 && !gives_way(kept[2]) && is_farther(kept[2], kept[1], kept[0])) {
        kept[1] = kept[2];
      }
      kept[place] = stamp;
    }
  }
  return left;
}

// Whether a read of the region needs to go through watch_global.
inline bool is_watched(const Machine& m, const Region& region) {
  const Shadow& shadow = m.shadows[&region - m.regions];
  return !region.constant && (shadow.pages.size || shadow.early_reads.size < kEarlyReads);
}

void watch_global(Machine& m, const Region& region, u64 address, u32 bytes, const Accessor& who) {
  Shadow& shadow = m.shadows[&region - m.regions];
  u64 base = region.address & ~15ull;
  if (!shadow.pages.size) {
    if (who.stamp.use() == Use::Read || who.stamp.use() == Use::StrongRead) {
      if (is_watched(m, region)) shadow.early_reads.push({address - base, bytes, who.stamp});
      return;
    }
    start_watching(m, shadow, region);
  }
  watch<true>(m, shadow, base, address - base, bytes, who);
}
