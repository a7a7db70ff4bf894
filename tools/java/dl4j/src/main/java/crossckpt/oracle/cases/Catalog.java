package crossckpt.oracle.cases;

import java.util.List;
import java.util.stream.Stream;

/** Every case that the oracle can build. */
public final class Catalog {
    private Catalog() {}

    public static List<Case> all() {
        return Stream.of(ReferenceCases.all(), UpdaterCases.all(), LossCases.all(), ActivationCases.all(),
                        ConvolutionCases.all(), PoolingCases.all(), BatchNormCases.all(), GraphCases.all(),
                        FrozenCases.all(), OverwriteCases.all(), FileCases.all(), RecurrentCases.all(),
                        SpatialCases.all(), VectorCases.all())
                .flatMap(List::stream).toList();
    }

    public static Case named(String name) {
        return all().stream().filter(each -> each.name().equals(name)).findFirst()
                .orElseThrow(() -> new IllegalArgumentException("no case is named " + name));
    }
}
