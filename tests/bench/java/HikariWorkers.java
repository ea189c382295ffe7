/* SPDX-License-Identifier: MIT */
import com.zaxxer.hikari.util.ConcurrentBag;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicIntegerFieldUpdater;

/** HikariCP's ConcurrentBag alone, without the JDBC proxies and clock reads of its pool. */
final class HikariWorkers extends Workers<HikariWorkers.Entry> {
    /** Keeps its state as HikariCP's own entries do, padded so that no two share a cache line. */
    static final class Entry implements ConcurrentBag.IConcurrentBagEntry {
        private static final AtomicIntegerFieldUpdater<Entry> STATE =
            AtomicIntegerFieldUpdater.newUpdater(Entry.class, "state");

        private volatile int state;
        long p0, p1, p2, p3, p4, p5, p6, p7, p8, p9, p10, p11, p12, p13, p14, p15;

        @Override
        public boolean compareAndSet(int expected, int next) {
            return STATE.compareAndSet(this, expected, next);
        }

        @Override
        public void setState(int next) {
            STATE.set(this, next);
        }

        @Override
        public int getState() {
            return STATE.get(this);
        }
    }

    private final ConcurrentBag<Entry> bag = new ConcurrentBag<>(waiting -> {});

    public static void main(String[] arguments) throws Exception {
        new HikariWorkers().serve();
    }

    @Override
    void fill(int slots) {
        for (int i = 0; i < slots; i++)
            bag.add(new Entry());
    }

    @Override
    Entry borrow() throws InterruptedException {
        return bag.borrow(1, TimeUnit.HOURS);
    }

    @Override
    void giveBack(Entry entry) {
        bag.requite(entry);
    }
}
